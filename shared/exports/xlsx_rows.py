"""A sheet's rows. They are read as lines in COPY's text format, and become XML a column at a time.

So most values cost no call in Python, and are never decoded.
"""

import re
from collections.abc import Generator, Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ColumnElement, Float, case, func, literal_column

from shared.exports.copying import copied, spelled_rows
from shared.exports.layout import TEXTS, TIMES, WORDS
from shared.exports.offsets import Offsets
from shared.exports.rows import Snapshot
from taskflow.database import set_local

#: Excel's limit on the characters in a cell.
MAX_CELL = 32_767
_NOT_XML = "\x00-\x08\x0b-\x1f\ufffe\uffff"
_NEEDS_ESCAPE = re.compile(f"[{_NOT_XML}]|_(?=x[0-9A-Fa-f]{{4}}[_{_NOT_XML}])")
#: LibreOffice takes the `_x2_` of `logo_x2_final` for an escape too. To escape it in turn would show in openpyxl and
#: pandas, so the text is cut into runs there, which every reader joins.
_IN_SHORT_ESCAPE = re.compile(f"(?<=_)(?=x[0-9A-Fa-f]{{1,3}}[_{_NOT_XML}])")
#: Without one of these bytes or an `_x`, a value is its own XML. U+FFFE and U+FFFF begin with the last.
_ODD = bytes(range(32)) + b"\\&<>\xef"
_UNESCAPED = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "\\": "\\"}
_ESCAPED = re.compile(r"\\(.)")
_ESCAPES = str.maketrans({character: f"\\{letter}" for letter, character in _UNESCAPED.items()})

#: Excel's number for 1 January 1970. It counts a 29 February 1900, so earlier days have one less.
_EPOCH_DAY, _FIRST_OF_MARCH = 25569, datetime(1900, 3, 1, tzinfo=UTC)
#: What follows the address of a cell.
_BLANK, _TEXT = b'"/>', b'" t="inlineStr"><is><t xml:space="preserve">%b</t></is></c>'


def read_lines(snapshot: Snapshot, columns: Sequence[str]) -> Generator[bytes, None, None]:
    """Each chunk ends with a whole line. A time is Excel's number for it, and a missing value is empty."""
    return (_copied if snapshot.can_copy else _written)(snapshot, columns)


def rows_as_xml(lines: Sequence[bytes], columns: Sequence[str], first_row: int, time_style: int) -> bytes:
    values = b"\t".join(lines).split(b"\t")
    numbers = [b"%d" % number for number in range(first_row, first_row + len(lines))]
    # For each row: its number, and then that again and a value for each cell.
    stride = 1 + 2 * len(columns)
    row, arguments = b'<row r="%b">', [b""] * (stride * len(lines))
    arguments[::stride] = numbers
    for index, name in enumerate(columns):
        cell, filling = _cells(name, values[index :: len(columns)], time_style)
        row += b'<c r="%c%%b%b' % (ord("A") + index, cell)
        arguments[2 * index + 1 :: stride], arguments[2 * index + 2 :: stride] = numbers, filling
    return (row + b"</row>") * len(lines) % tuple(arguments)


def _copied(snapshot: Snapshot, columns: Sequence[str]) -> Generator[bytes, None, None]:
    offsets, march = Offsets(snapshot), _FIRST_OF_MARCH.replace(tzinfo=snapshot.zone)

    def serial(instant: Any) -> ColumnElement[float]:
        seconds = func.date_part(literal_column("'epoch'"), offsets.wall_time(instant), type_=Float)
        return seconds / 86400.0 + case((instant < march, _EPOCH_DAY - 1), else_=_EPOCH_DAY)

    set_local(snapshot.connection, extra_float_digits=1)  # a role's setting could round the times
    return copied(snapshot, spelled_rows(snapshot, columns, text=lambda text: text, time=serial), "NULL ''")


def _written(snapshot: Snapshot, columns: Sequence[str]) -> Generator[bytes, None, None]:
    zone = snapshot.zone

    def spelled(value: object) -> str:
        if isinstance(value, datetime):
            wall = value.astimezone(zone).replace(tzinfo=UTC, microsecond=0)
            return str(wall.timestamp() / 86400 + (_EPOCH_DAY - (wall < _FIRST_OF_MARCH)))
        return "" if value is None else str(value).translate(_ESCAPES)

    for batch in snapshot.batches(columns):
        yield "".join("\t".join(map(spelled, row)) + "\n" for row in batch).encode()


def _cells(name: str, values: list[bytes], time_style: int) -> tuple[bytes, list[bytes]]:
    """A format for this column's cells, and what to fill it with in each row."""
    if name in (*TEXTS, *WORDS):
        if not _is_plain(b"".join(values)) or max(map(len, values)) > MAX_CELL:
            return b"%b", list(map(_text_cell, values))
        cell = _TEXT
    else:
        cell = b'" s="%d"><v>%%b</v></c>' % time_style if name in TIMES else b'"><v>%b</v></c>'
    return (cell, values) if all(values) else (b"%b", [cell % each if each else _BLANK for each in values])


def _is_plain(text: bytes) -> bool:
    return len(text.translate(None, _ODD)) == len(text) and text.rfind(b"_x") < 0


def _text_cell(value: bytes) -> bytes:
    """An inline string, which is never a formula or a link."""
    if len(value) <= MAX_CELL and _is_plain(value):
        return _TEXT % value if value else _BLANK
    if len(text := _ESCAPED.sub(lambda match: _UNESCAPED[match[1]], value.decode())) > MAX_CELL:
        raise ValueError(f"A text of {len(text):,} characters does not fit in a cell.")
    if "_x" in text and len(runs := _IN_SHORT_ESCAPE.split(text)) > 1:
        inner = "".join(f"<r>{_text_element(run)}</r>" for run in runs)
    else:
        inner = _text_element(text)
    return f'" t="inlineStr"><is>{inner}</is></c>'.encode()


def _text_element(text: str) -> str:
    if "_x" in text or not text.isprintable():
        text = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return f'<t xml:space="preserve">{text}</t>'
