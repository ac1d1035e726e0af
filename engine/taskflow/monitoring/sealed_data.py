"""Finding what is encrypted with a key that this process lacks, in every table of the engine.

No list says which columns are sealed, so none can be left off it: any text or JSON is searched for sealed values.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import JSON, Column, Row, String, Table, Text, case, cast, literal, select, tuple_

from taskflow.database import reading
from taskflow.hosting.keys import SEALED, SEALED_START, can_unseal
from taskflow.jobs.limit_keys import PREFIX, decrypted, is_encrypted
from taskflow.ledger.tables import runs
from taskflow.migrations.tables import metadata

BATCH = 2000
#: These hold whatever a caller gave, which may be a token that the app has encrypted with a key of its own.
_GIVEN_IN_CLEAR = {"name", "tag", "unique_key", "debounce_key", "request_id", "trace", "reason", "finding", "refusal"}


@dataclass
class Unreadable:
    table: str
    columns: set[str] = field(default_factory=set)
    rows: int = 0
    #: The first of them, as "run 7" if it belongs to a run. A row with no key has no name.
    example: str = ""


def unreadable_data() -> Iterator[Unreadable]:
    for table in metadata.sorted_tables:
        found = Unreadable(table.name)
        names = [each.name for each in table.c if _may_be_sealed(each)]
        for row in _rows(table, names):
            texts = zip(names, row[len(table.primary_key) :], strict=False)
            if lost := {name for name, text in texts if text and not _opens(text)}:
                found.columns |= lost
                found.rows += 1
                found.example = found.example or _described(table, row)
        if found.rows:
            yield found


def _opens(text: str) -> bool:
    """A limit's key counts too, since a start may count against a rate for longer than its run is kept."""
    return bool(decrypted(text)) if is_encrypted(text) else all(map(can_unseal, SEALED.findall(text)))


def _may_be_sealed(column: Column[Any]) -> bool:
    kind = getattr(column.type, "impl_instance", column.type)
    return isinstance(kind, String | JSON) and column.name not in _GIVEN_IN_CLEAR


def _rows(table: Table, names: list[str]) -> Iterator[Row[*tuple[Any, ...]]]:
    """Each one's primary key, those of these columns that hold something sealed, and its run if it names one."""
    if not names:
        return
    key, texts = list(table.primary_key), [cast(table.c[name], Text) for name in names]
    sealed = (case((text.contains(SEALED_START) | text.startswith(PREFIX), text)) for text in texts)
    of_run = [table.c.run_id.label("of_run")] if "run_id" in table.c else []
    page = first = select(*key, *sealed, *of_run).order_by(*key).limit(BATCH if key else None)
    while True:
        count = 0
        # A transaction for each page, so that none outlasts its deadline.
        with reading() as db:
            for row in db.execute(page.execution_options(yield_per=100)):
                count += 1
                yield row
        if count < BATCH or not key:
            return
        page = first.where(tuple_(*key) > tuple_(*map(literal, row[: len(key)], (each.type for each in key))))


def _described(table: Table, row: Row[*tuple[Any, ...]]) -> str:
    if table is runs or "run_id" in table.c:
        return f"run {row.id if table is runs else row.of_run}"
    return repr(row[0]) if len(table.primary_key) else ""
