"""CSV. PostgreSQL writes it with COPY; for SQLite, the same bytes are made here."""

import re
from collections.abc import Generator, Sequence
from contextlib import closing
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Text, case, cast, func

from shared.exports.copying import copied, spelled_rows
from shared.exports.formulas import defused
from shared.exports.layout import DEFAULT_COLUMNS, TEXTS
from shared.exports.offsets import Offsets
from shared.exports.rows import Snapshot

#: Some spreadsheets skip these at the start of a cell.
_BLANKS = ("\t", "\r", "\n")


def write_csv(snapshot: Snapshot) -> Generator[bytes, None, None]:
    columns = snapshot.layout.columns or DEFAULT_COLUMNS
    yield (snapshot.layout.separator.join(columns) + "\n").encode("utf-8-sig")  # the mark makes Excel read accents
    with closing((_copied if snapshot.can_copy else _written)(snapshot, columns)) as chunks:
        yield from map(defused, chunks)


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
        text = "" if value is None else str(value)
        if text.startswith(_BLANKS):
            text = f"'{text}"
        return '"' + text.replace('"', '""') + '"' if (always and text) or needs_quotes(text) else text

    for batch in snapshot.batches(columns):
        yield "".join(separator.join(map(cell, row, quoted)) + "\n" for row in batch).encode()


def _copied(snapshot: Snapshot, columns: Sequence[str]) -> Generator[bytes, None, None]:
    rows = spelled_rows(snapshot, columns, text=_without_blank_start, time=Offsets(snapshot).wall_time)
    if len(columns) == 1:
        # No value would be a blank line, which readers skip. Empty text is written as "".
        rows = rows.with_only_columns(func.coalesce(cast(rows.selected_columns[0], Text), "").label(columns[0]))
    options = f"FORMAT csv, DELIMITER '{snapshot.layout.separator}'"
    if quoted := _always_quoted(snapshot, columns):
        options += f", FORCE_QUOTE ({', '.join(quoted)})"
    return copied(snapshot, rows, options)


def _without_blank_start(text: Any) -> ColumnElement[str]:
    starts_blank = func.ascii(text).in_(list(map(ord, _BLANKS)))
    return case((starts_blank, func.concat("'", text)), else_=func.nullif(text, ""))
