"""The secrets to mask in what is shown of a run: those of its whole tree, since values pass both up and down it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import Column, ColumnElement, Integer, Row, Select, case, func, select
from sqlalchemy.orm import Session

from taskflow.base.stored_values import secrets_in
from taskflow.database import on_postgresql
from taskflow.database.for_each import ForEach
from taskflow.database.schema import Id, among
from taskflow.hosting.keys import Undecryptable, unseal
from taskflow.ledger.relatives import by_index, trees_of
from taskflow.ledger.tables import runs
from taskflow.ledger.workflow_tables import signals, steps

#: Sealed JSON. A `value` is read under its step's name, and any other under its column's, as an argument would be.
STEP_COLUMNS = [steps.c.value, steps.c.secrets]
#: What one page reads of steps, and of signals. A run with more than its share gives its first and its last.
MAX_ROWS, LEAST_ROWS = 2000, 4
#: The values of one kind that a page reads share this many bytes, though a value of the least size is always read.
MAX_BYTES, LEAST_BYTES = 4_000_000, 8000
#: As `PartsFailed` names the parts whose errors it quotes.
_QUOTED_RUN = re.compile(r"\bRun ([0-9]{1,18}) is ")
_MAX_QUOTED = 20

#: A run's id, and some of its secrets.
Found = Iterator[tuple[int, list[str]]]
Rows = Sequence[Row[*tuple[Any, ...]]]


def secrets_by_run(db: Session, ids: Sequence[int]) -> dict[int, list[str]]:
    """Its cost follows the number of ids, and not the size of their trees."""
    if not ids:
        return {}
    own = db.execute(select(runs.c.id, runs.c.error, runs.c.arguments, runs.c.result).where(_these(ids))).all()
    trees = trees_of(db, {row.id: _quoted_runs(row.error) for row in own})
    found: dict[int, list[str]] = defaultdict(list, {row.id: secrets_in_sealed(*row[2:]) for row in own})
    near, others = [each for tree in trees for each in tree.near], [each for tree in trees for each in tree.others]
    readers = [own_secrets(db, [each for each in near if each not in found]), own_secrets(db, others)]
    for some in filter(None, (near, others)):
        readers += [
            _of_rows(db, some, STEP_COLUMNS, steps.c.id),
            _of_rows(db, some, [signals.c.value], signals.c.sent_at),
        ]
    for run_id, secrets in (each for reader in readers for each in reader):
        found[run_id] += secrets
    of_trees = (list({secret for run_id in (*tree.near, *tree.others) for secret in found[run_id]}) for tree in trees)
    return {run_id: secrets for tree, secrets in zip(trees, of_trees, strict=True) for run_id in tree.near}


def own_secrets(db: Session, ids: Sequence[int]) -> Found:
    """Of these runs' arguments and results, but for values that are too large to read so many of."""
    if ids:
        values = (_unless_large(column, len(ids)) for column in (runs.c.arguments, runs.c.result))
        for run_id, *sealed in db.execute(select(runs.c.id, *values).where(_these(ids))):
            yield run_id, secrets_in_sealed(*sealed)


def secrets_in_sealed(*sealed: str | None, name: str = "") -> list[str]:
    found = []
    for each in filter(None, sealed):
        with suppress(Undecryptable, ValueError):  # a run that failed for its unreadable arguments must still be listed
            found += secrets_in(unseal(each), name)
    return found


def _these(ids: Sequence[int]) -> ColumnElement[bool]:
    return among(runs.c.id, "ids", ids)


def _quoted_runs(error: str | None) -> list[int]:
    with suppress(Undecryptable):
        return list(map(int, _QUOTED_RUN.findall(unseal(error))[:_MAX_QUOTED])) if error else []
    return []


def _unless_large(column: ColumnElement[str], rows: int) -> ColumnElement[str]:
    # PostgreSQL knows a value's bytes without reading it.
    size = func.octet_length(column) if on_postgresql() else func.length(column)
    return case((size <= max(MAX_BYTES // rows, LEAST_BYTES), column))


def _of_rows(db: Session, ids: Sequence[int], columns: Sequence[Column[str]], age: Column[Any]) -> Found:
    """Of these runs' steps, or of their signals."""
    table = age.table
    theirs = among(table.c.run_id, "ids", ids)
    some = select(table.c.run_id).where(theirs).order_by(table.c.run_id).limit(MAX_ROWS + 1).subquery()
    if not (count := db.scalar(select(func.count()).select_from(some))):
        return
    values = select(table.c.run_id, table.c.name, *(_unless_large(each, count).label(each.name) for each in columns))
    rows = db.execute(values.where(theirs)).all() if count <= MAX_ROWS else _first_and_last(db, ids, values, age)
    for run_id, name, *sealed in rows:
        for column, each in zip(columns, sealed, strict=True):
            yield run_id, secrets_in_sealed(each, name=name if column.name == "value" else column.name)


def _first_and_last(db: Session, ids: Sequence[int], rows: Select[*tuple[Any, ...]], age: Column[Any]) -> Rows:
    run_id = age.table.c.run_id
    one = by_index(select(run_id), run_id, runs.c.id).limit(1).scalar_subquery()
    with_any = db.scalars(select(runs.c.id).where(_these(ids), one.is_not(None))).all()
    keys = [{"run": each, "most": max(MAX_ROWS // len(with_any), LEAST_ROWS) // 2} for each in with_any]

    def by(order: ColumnElement[Any]) -> Rows:
        of_each = ForEach(
            lambda run, most: by_index(rows, run_id, run).order_by(order).limit(most), run=Id, most=Integer()
        )
        return of_each.rows(db, keys)

    return [*by(age.asc()), *by(age.desc())]
