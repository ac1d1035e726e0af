"""The runs of an order key, which go one at a time. Its head keeps its turn until it has ended, unless as failed."""

from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, Text, bindparam, exists, select, update
from sqlalchemy.orm import Session

from taskflow.database.for_each import ForEach
from taskflow.database.schema import unindexed
from taskflow.ledger.lines import MAY_BE_ADMITTED, WAITERS, Waiter, head_of
from taskflow.ledger.tables import FAILED, keeps_order, runs, state_guard, stopping
from taskflow.ledger.watermarks import watermarks

_behind = runs.alias("behind")
#: True of a run that no other of its order key is ahead of.
IS_NEXT = runs.c.order_key.is_(None) | (runs.c.id == head_of(runs.c.job, runs.c.order_key))
#: True of a failed run for which others wait.
HOLDS_OTHERS = runs.c.order_key.is_not(None) & exists().where(
    keeps_order(_behind),
    _behind.c.job == runs.c.job,
    _behind.c.order_key == runs.c.order_key,
    unindexed(_behind.c.state) != "failed",
)


class Head(NamedTuple):
    run: Waiter
    has_turn: bool
    state: str
    may_be_admitted: bool


def _head(key: ColumnElement[str]) -> Select[*tuple[Any, ...]]:
    columns = WAITERS.add_columns(runs.c.has_turn, runs.c.state, MAY_BE_ADMITTED.label("may_be_admitted"))
    return columns.where(runs.c.id == head_of(bindparam("name", type_=Text), key))


_HEADS = ForEach(_head, key=Text())
# No join: an empty table has no statistics, so PostgreSQL might start from the runs.
_ITS_KEY = select(runs.c.order_key).where(runs.c.id == stopping.c.run_id, unindexed(runs.c.job) == bindparam("name"))
_STOPPING = select(_ITS_KEY.scalar_subquery(), stopping.c.run_id)


def heads(db: Session, job: str, keys: Collection[str], shape: str = "") -> list[Head]:
    rows = _HEADS.rows(db, [{"key": key} for key in keys], name=job, shape=shape, **watermarks([job]))
    return [Head(Waiter._make(row[:-3]), *row[-3:]) for row in rows]


def give_up_turn(db: Session, run_id: int) -> bool:
    """For a failed run that cannot be deleted. If it is retried after all, admission works its key out anew."""
    holding = update(runs).where(runs.c.id == run_id, state_guard(FAILED), runs.c.order_key.is_not(None))
    return bool(db.connection().execute(holding.values(order_key=None, has_turn=False)).rowcount)


def still_stopping(db: Session, job: str) -> dict[str, int]:
    """By their order keys, the runs whose thread goes on. Ask after `heads`, since a cancel moves a run here."""
    return {key: run_id for key, run_id in db.connection().execute(_STOPPING, {"name": job}) if key}
