"""Writing the rows that stand for skipped slots."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Row, bindparam, insert, update
from sqlalchemy.orm import Session

from taskflow.database.schema import among, db_now
from taskflow.ledger.tables import SKIPPED, Cause, runs

_OF_A_SERIES = (
    "job", "queue", "schedule", "state", "reason", "cause", "blocked_by", "created_at", "run_at", "finished_at",
)  # fmt: skip
_EXTEND = (
    update(runs)
    .where(runs.c.id == bindparam("series"))
    .values(slots=runs.c.slots + bindparam("count"), last_slot=bindparam("last"), finished_at=db_now())
)
_INSERT = (
    insert(runs)
    .values(state=SKIPPED, created_at=db_now(), run_at=db_now(), finished_at=db_now())
    .returning(runs.c.id, runs.c.schedule, runs.c.last_slot)
)


class Series(NamedTuple):
    """Skipped slots that follow each other. The columns of those names."""

    slot: datetime
    last_slot: datetime
    slots: int


def insert_series(db: Session, rows: Sequence[Mapping[str, object]]) -> dict[tuple[str, datetime], int]:
    """Returns their ids, by entry and last slot."""
    return {(row.schedule, row.last_slot): row.id for row in db.connection().execute(_INSERT, rows)} if rows else {}


def extend_series(db: Session, further: Mapping[int, Series]) -> None:
    if changes := [{"series": id, "count": each.slots, "last": each.last_slot} for id, each in further.items()]:
        db.connection().execute(_EXTEND, changes)


def set_series(db: Session, run_id: int, series: Series) -> None:
    db.execute(update(runs).where(runs.c.id == run_id).values(series._asdict()))


def split_series(db: Session, row: Row[*tuple[Any, ...]], remaining: Sequence[Series]) -> None:
    """The row keeps the last of these, and each of the others gets a copy of it."""
    set_series(db, row.id, remaining[-1])
    shared = {name: getattr(row, name) for name in _OF_A_SERIES}
    if copies := [shared | each._asdict() for each in remaining[:-1]]:
        db.connection().execute(insert(runs), copies)


def give_up_slots(db: Session, ids: Sequence[int]) -> None:
    """For runs that their job has skipped, and whose slots are being backfilled."""
    db.execute(update(runs).where(among(runs.c.id, "ids", ids)).values(slot=None, cause=Cause.BACKFILLED))
