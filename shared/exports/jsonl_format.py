"""JSON Lines. PostgreSQL writes them with COPY; for SQLite, the same bytes are made here."""

import codecs
import json
from collections.abc import Generator, Sequence
from contextlib import closing
from datetime import datetime, timedelta, timezone
from json.encoder import encode_basestring_ascii
from typing import Any

from sqlalchemy import ColumnElement, Text, case, cast, func

from shared.exports.copying import copied, spelled_rows
from shared.exports.layout import DEFAULT_COLUMNS, TIMES, WORDS
from shared.exports.offsets import Offsets
from shared.exports.rows import Snapshot
from shared.fields import spell_time

_COLUMNS = (*DEFAULT_COLUMNS, "creator_id", "assignee_id")
#: JSON escapes these characters, so no value holds one, and COPY finds nothing to quote.
_BETWEEN, _NULL = b"\x02", b"\x03"
_OPTIONS = r"FORMAT csv, QUOTE E'\x01', DELIMITER E'\x02', NULL E'\x03'"


def write_jsonl(snapshot: Snapshot) -> Generator[bytes, None, None]:
    """ASCII only, so that no reader takes U+2028 for the end of a line. Times that are not in UTC have an offset."""
    return (_copied if snapshot.can_copy else _written)(snapshot, snapshot.layout.columns or _COLUMNS)


def _written(snapshot: Snapshot, columns: Sequence[str]) -> Generator[bytes, None, None]:
    zone = snapshot.zone
    time = spell_time if zone.key == "UTC" else lambda instant: instant.astimezone(zone).isoformat(" ", "seconds")
    encode = json.JSONEncoder(default=time, separators=(",", ":")).encode
    for batch in snapshot.batches(columns):
        yield "".join(encode(dict(zip(columns, row, strict=True))) + "\n" for row in batch).encode()


def _copied(snapshot: Snapshot, columns: Sequence[str]) -> Generator[bytes, None, None]:
    """PostgreSQL spells the values, and they get their names a chunk at a time. `row_to_json` takes twice as long."""
    offsets = Offsets(snapshot)

    def time(instant: Any) -> ColumnElement[Any]:
        wall = offsets.wall_time(instant)
        if snapshot.zone.key == "UTC":
            return wall
        spelled = {each: _spell_offset(each) for each in offsets.seconds}
        return cast(wall, Text) + case(spelled, value=offsets.at(instant))

    rows = spelled_rows(snapshot, columns, text=func.to_json, time=time)
    fields = (f'"{name}":"%b"' if name in (*TIMES, *WORDS) else f'"{name}":%b' for name in columns)
    line = f"{{{','.join(fields)}}}\n".encode()
    with closing(copied(snapshot, rows, _OPTIONS)) as chunks:
        for chunk in chunks:
            escaped = chunk.decode().encode("ascii", "taskflow.json").replace(b"\x7f", rb"\u007f")
            values = escaped.replace(b"\n", _BETWEEN).split(_BETWEEN)[:-1]
            lines = line * (len(values) // len(columns)) % tuple(values)
            yield lines.replace(b'"%b"' % _NULL, _NULL).replace(_NULL, b"null")


def _spell_offset(seconds: int) -> str:
    return datetime(2000, 1, 1, tzinfo=timezone(timedelta(seconds=seconds))).isoformat()[19:]


def _escape(error: Any) -> tuple[str, int]:
    return encode_basestring_ascii(error.object[error.start : error.end])[1:-1], error.end


codecs.register_error("taskflow.json", _escape)
