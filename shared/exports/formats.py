"""The formats of export files."""

import json
from collections.abc import Callable, Generator
from typing import NamedTuple

from shared.exports.csv_format import write_csv
from shared.exports.rows import Snapshot
from shared.exports.xlsx_format import write_xlsx
from shared.fields import spell_time


class Format(NamedTuple):
    write: Callable[[Snapshot], Generator[bytes, None, None]]
    media_type: str


def write_jsonl(snapshot: Snapshot) -> Generator[bytes, None, None]:
    # ASCII only, so that no reader takes U+2028 for the end of a line.
    encode = json.JSONEncoder(default=spell_time, separators=(",", ":")).encode
    for batch in snapshot.batches():
        names = batch[0]._fields
        yield "".join(encode(dict(zip(names, row, strict=True))) + "\n" for row in batch).encode()


FORMATS = {
    "csv": Format(write_csv, "text/csv; charset=utf-8"),
    "xlsx": Format(write_xlsx, "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"),
    "jsonl": Format(write_jsonl, "application/x-ndjson"),
}
