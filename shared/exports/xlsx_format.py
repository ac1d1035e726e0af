"""Spreadsheets. XlsxWriter makes the workbook with its headers, and the rows are put into that as XML.

Given to XlsxWriter cell by cell, they would take many times as long.
"""

import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from io import BytesIO
from itertools import chain, islice
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile
from zoneinfo import ZoneInfo

from xlsxwriter import Workbook

from shared.exports.layout import DEFAULT_COLUMNS, TIMES
from shared.exports.rows import Snapshot
from shared.exports.scratch import scratch_folder
from shared.exports.xlsx_rows import read_lines, rows_as_xml
from shared.storage.base import CHUNK

#: Excel's limit, less the header.
ROWS_PER_SHEET = 1_048_575
#: What a row counts for beside its values, since even a blank one becomes XML.
_ROW_BYTES = 30
_WIDTHS = {"id": 10, "title": 48, "description": 60, "creator": 24, "assignee": 24}


def write_xlsx(snapshot: Snapshot) -> Generator[bytes, None, None]:
    columns = snapshot.layout.columns or DEFAULT_COLUMNS
    starts = range(0, snapshot.total or 1, ROWS_PER_SHEET)
    empty, time_style = _empty_book(columns, snapshot.zone, len(starts))
    sheets = {f"xl/worksheets/sheet{number}.xml": start for number, start in enumerate(starts, 1)}

    def filled(sheet: bytes, lines: Iterator[bytes], start: int) -> Iterator[bytes]:
        size, done = min(snapshot.total - start, ROWS_PER_SHEET), 0
        head, end, tail = sheet.partition(b"</sheetData>")
        yield re.sub(b'<dimension ref="[^"]*"', b'<dimension ref="A1:%c%d"' % (64 + len(columns), size + 1), head)
        while some := _some(islice(lines, size - done)):
            yield rows_as_xml(some, columns, done + 2, time_style)
            done += len(some)
            snapshot.on_progress(start + done)
        yield end + tail

    # Reading is the short part, so progress is that of the rest.
    chunks = read_lines(replace(snapshot, on_progress=lambda _: None), columns)
    with scratch_folder() as folder:
        path, sheet = Path(folder, "tasks.xlsx"), Path(folder, "sheet.xml")
        with (
            closing(chunks),
            snapshot.read_ahead(chunks) as read,
            ZipFile(path, "w", ZIP_DEFLATED, compresslevel=2) as book,
        ):
            for name in empty.namelist():
                if name not in sheets:
                    book.writestr(name, empty.read(name))
            lines = chain.from_iterable(map(bytes.splitlines, read))
            for name, start in sheets.items():
                # Through a file, whose size says whether it needs Zip64, which older programs cannot open.
                with sheet.open("wb") as xml:
                    xml.writelines(filled(empty.read(name), lines, start))
                book.write(sheet, name)
        with path.open("rb") as file:
            yield from iter(lambda: file.read(CHUNK), b"")


def _some(lines: Iterator[bytes]) -> list[bytes]:
    """Counted in bytes, so that long texts take no more memory than short ones."""
    some: list[bytes] = []
    size = 0
    while size < CHUNK // 4 and (more := list(islice(lines, 50))):
        some += more
        size += sum(map(len, more)) + _ROW_BYTES * len(more)
    return some


def _empty_book(columns: Sequence[str], zone: ZoneInfo, sheets: int) -> tuple[ZipFile, int]:
    """The workbook without rows, and the number of its style for times, which shows their zone."""
    book = Workbook(made := BytesIO(), {"in_memory": True})
    bold = book.add_format({"bold": True})
    time = book.add_format({"num_format": f'yyyy-mm-dd hh:mm:ss" {zone.key}"', "align": "left"})
    for number in range(1, sheets + 1):
        sheet = book.add_worksheet(f"Tasks {number}" if number > 1 else "Tasks")
        for index, name in enumerate(columns):
            width, style = (21 + len(zone.key), time) if name in TIMES else (_WIDTHS.get(name, 13), None)
            sheet.set_column(index, index, width, style)
        sheet.write_row(0, 0, columns, bold)
        sheet.freeze_panes(1, 0)
    book.close()
    return ZipFile(made), time.xf_index
