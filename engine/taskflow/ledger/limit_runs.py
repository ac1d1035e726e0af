"""The runs under one shared limit, for an operator who looks at it or changes it."""

from collections.abc import Collection, Iterator
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import ColumnElement, func, select, update
from sqlalchemy.orm import Session

from taskflow.database.schema import among, db_now
from taskflow.ledger.backlog import DUE
from taskflow.ledger.limit_tables import limits, shared_name, starts
from taskflow.ledger.run_keys import keys_in
from taskflow.ledger.tables import GATED_BY_JOB, QUEUED, runs, state_guard


class Queued(NamedTuple):
    """Some runs that have one of a limit's keys."""

    key: str
    first: int
    due: int
    #: Those that have a place, and that no worker has claimed yet.
    admitted: int


def recorded_limits(db: Session) -> list[str]:
    return list(db.scalars(select(limits.c.name)))


def paused_limits(db: Session) -> dict[str, datetime]:
    """Since when."""
    paused = select(limits.c.name, limits.c.paused_at).where(limits.c.paused_at.is_not(None))
    return dict(db.execute(paused.order_by(limits.c.name)).all())


def queued_under(db: Session, limit: str, jobs: Collection[str]) -> Iterator[Queued]:
    counts = (func.min(runs.c.id), func.count().filter(DUE), func.count().filter(~runs.c.awaits_limit))
    for keys, *figures in db.execute(select(runs.c["keys"], *counts).where(_queued(jobs)).group_by(runs.c["keys"])):
        yield from (Queued(key, *figures) for name, key in keys_in(keys).limits if name == limit)


def take_back_places(db: Session, jobs: Collection[str]) -> None:
    """Their admitted runs go back to their gates. One that is locked is being claimed or cancelled."""
    admitted = select(runs.c.id).where(_queued(jobs), ~runs.c.awaits_limit, DUE).with_for_update(skip_locked=True)
    # Being let in has overwritten its time, and it is not to lose its turn.
    back = update(runs).values(awaits_limit=True, run_at=runs.c.created_at)
    db.execute(back.where(among(runs.c.id, "ids", db.scalars(admitted).all())))


def shorten_window(db: Session, limit: str, seconds: float) -> None:
    """Or a day's starts would count for a day against a rate for each second."""
    longer = (starts.c.job == shared_name(limit)) & (starts.c.counts_until > db_now(seconds))
    db.execute(update(starts).where(longer).values(counts_until=db_now(seconds)))


def _queued(jobs: Collection[str]) -> ColumnElement[bool]:
    return GATED_BY_JOB & among(runs.c.job, "jobs", list(jobs)) & state_guard(QUEUED)
