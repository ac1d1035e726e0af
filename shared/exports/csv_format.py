"""CSV. PostgreSQL writes it with COPY; for SQLite, the same bytes are made here."""

import re
from collections.abc import Generator, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Text, case, cast, func

from shared.exports.copying import copied, spelled_rows
from shared.exports.layout import DEFAULT_COLUMNS, TEXTS
from shared.exports.offsets import Offsets
from shared.exports.rows import Snapshot

#: A spreadsheet would take a cell that starts with one of these for a formula.
_SIGN = "[-=+@＝＋－＠]"
#: A reader that expects another separator ignores the quotes, so a cell may start after any of them, or on any line.
#: It may then drop quotes and spaces from that start. Python and PostgreSQL read this pattern alike.
_FORMULA = re.compile(f'((?:^|[,;\t\r\n])[ "]*)({_SIGN})')
_AS_TEXT = r"\1'\2"
#: Most texts have none, and this search is much the quicker.
_has_sign = re.compile(_SIGN).search
#: Some spreadsheets skip these at the start of a cell.
_BLANKS = ("\t", "\r", "\n")


def write_csv(snapshot: Snapshot) -> Generator[bytes, None, None]:
    columns = snapshot.layout.columns or DEFAULT_COLUMNS
    yield (snapshot.layout.separator.join(columns) + "\n").encode("utf-8-sig")  # the mark makes Excel read accents
    yield from (_copied if snapshot.can_copy else _written)(snapshot, columns)


def _always_quoted(snapshot: Snapshot, columns: Sequence[str]) -> list[str]:
    """A reader may split at commas too, and `a,b` would then shift the columns after it."""
    return [] if snapshot.layout.separator == "," else [name for name in columns if name in TEXTS]


def _written(snapshot: Snapshot, columns: Sequence[str]) -> Generator[bytes, None, None]:
    separator, zone = snapshot.layout.separator, snapshot.zone
    quoted = [name in _always_quoted(snapshot, columns) for name in columns]
    # The csv module's quoting of a lone carriage return depends on the Python version.
    needs_quotes = re.compile(f'["{separator}\r\n]' + (r"|\A(\\\.)?\Z" if len(columns) == 1 else "")).search

    def cell(value: object, always: bool) -> str:
        if isinstance(value, datetime):
            return value.astimezone(zone).replace(tzinfo=None).isoformat(" ", "seconds")
        text = _defused(value) if isinstance(value, str) else "" if value is None else str(value)
        return '"' + text.replace('"', '""') + '"' if (always and text) or needs_quotes(text) else text

    for batch in snapshot.batches(columns):
        yield "".join(separator.join(map(cell, row, quoted)) + "\n" for row in batch).encode()


def _copied(snapshot: Snapshot, columns: Sequence[str]) -> Generator[bytes, None, None]:
    rows = spelled_rows(snapshot, columns, text=_defused_in_sql, time=Offsets(snapshot).wall_time)
    if len(columns) == 1:
        # No value would be a blank line, which readers skip. Empty text is written as "".
        rows = rows.with_only_columns(func.coalesce(cast(rows.selected_columns[0], Text), "").label(columns[0]))
    options = f"FORMAT csv, DELIMITER '{snapshot.layout.separator}'"
    if quoted := _always_quoted(snapshot, columns):
        options += f", FORCE_QUOTE ({', '.join(quoted)})"
    return copied(snapshot, rows, options)


def _defused(text: str) -> str:
    safe = _FORMULA.sub(_AS_TEXT, text) if _has_sign(text) else text
    return f"'{safe}" if text.startswith(_BLANKS) else safe


def _defused_in_sql(text: Any) -> ColumnElement[str]:
    safe = func.regexp_replace(text, _FORMULA.pattern, _AS_TEXT, "g")
    return case(
        (func.ascii(text).in_(list(map(ord, _BLANKS))), func.concat("'", safe)),
        (text.regexp_match(_SIGN), safe),
        else_=func.nullif(text, ""),
    )
