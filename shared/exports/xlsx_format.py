"""Spreadsheets."""

import re
from collections.abc import Generator
from datetime import datetime
from pathlib import Path
from typing import Any

from xlsxwriter import Workbook
from xlsxwriter.exceptions import FileCreateError
from xlsxwriter.worksheet import Worksheet

from shared.exports.rows import COLUMNS, Snapshot
from shared.exports.scratch import scratch_folder
from shared.storage.base import CHUNK

#: Excel's limit, less the header.
ROWS_PER_SHEET = 1_048_575
_WIDTHS = (10, 48, 60, 13, 24, 24, 20, 20)
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}[_\x00-\x08\x0b-\x1f\ufffe\uffff])")


class _Sheet(Worksheet):  # type: ignore[misc]
    @staticmethod
    def _escape_control_characters(data: str) -> str:
        """XlsxWriter's own misses look-alikes of an escape that overlap, such as `_x0041_x0042_`."""
        return _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", data)


def write_xlsx(snapshot: Snapshot) -> Generator[bytes, None, None]:
    with scratch_folder() as folder:
        path = Path(folder, "tasks.xlsx")
        book = Workbook(path, {"constant_memory": True, "tmpdir": folder, "remove_timezone": True, "use_zip64": True})
        _fill(book, snapshot)
        try:
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None  # the OSError, which says that the disk is full
        with path.open("rb") as file:
            yield from iter(lambda: file.read(CHUNK), b"")


def _fill(book: Any, snapshot: Snapshot) -> None:
    bold, date = book.add_format({"bold": True}), book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
    sheet, line = _new_sheet(book, bold), 0
    for batch in snapshot.batches():
        for row in batch:
            if line == ROWS_PER_SHEET:
                sheet, line = _new_sheet(book, bold), 0
            line += 1
            sheet.write_number(line, 0, row[0])
            for column, value in enumerate(row[1 : len(COLUMNS)], 1):
                if isinstance(value, datetime):
                    sheet.write_datetime(line, column, value.replace(microsecond=0), date)
                elif value and sheet.write_string(line, column, value) != 0:  # never a formula or a link
                    raise ValueError(f"The {COLUMNS[column]} of task {row[0]} does not fit in a cell.")


def _new_sheet(book: Any, bold: Any) -> Any:
    count = len(book.worksheets())
    sheet = book.add_worksheet(f"Tasks {count + 1}" if count else "Tasks", _Sheet)
    for column, width in enumerate(_WIDTHS):
        sheet.set_column(column, column, width)
    sheet.write_row(0, 0, COLUMNS, bold)
    sheet.freeze_panes(1, 0)
    return sheet
