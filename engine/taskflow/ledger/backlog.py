"""What waits in the ledger, as workers and operators ask about it."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Select, exists, false, func, literal_column, select
from sqlalchemy.orm import Session

from taskflow.database.schema import db_now, unindexed
from taskflow.ledger.pauses import NOT_PAUSED
from taskflow.ledger.tables import DEBOUNCED, IS_STOPPING, MAY_EXPIRE, QUEUED, RUNNING, runs, state_guard, stopping

DUE = runs.c.run_at <= db_now()
EXPIRED = runs.c.expires_at.is_not(None) & (runs.c.expires_at <= db_now())
TO_EXPIRE = MAY_EXPIRE & EXPIRED & state_guard(QUEUED)

_earlier = runs.alias("earlier")
_SAME_KEY = _earlier.c.debounce_key == runs.c.debounce_key
#: A debounced run waits until the one before it has ended, with all its retries, and its thread has stopped.
BEHIND_ITS_PREDECESSOR = DEBOUNCED & (
    exists().where(_SAME_KEY, _earlier.c.job == runs.c.job, _earlier.c.id < runs.c.id, _earlier.c.finished_at.is_(None))
    # As a join, SQLite would read the whole ledger for it.
    | exists().where(_SAME_KEY, unindexed(_earlier.c.job) == runs.c.job, _earlier.c.id.in_(select(stopping.c.run_id)))
)
_other = runs.alias("other_suspect")
#: True of a suspect that the hosts of some running ones cannot start, since it or they are in quarantine.
MEETS_A_QUARANTINE = runs.c.suspect & exists().where(
    _other.c.suspect == literal_column("true"),
    _other.c.finished_at.is_(None),
    unindexed(_other.c.state) == RUNNING,
    _other.c.quarantined | runs.c.quarantined,
)
#: True of a queued run that nothing but a limit or a pause keeps waiting.
READY = DUE & ~EXPIRED & ~IS_STOPPING & ~BEHIND_ITS_PREDECESSOR


def may_start(jobs: Collection[str]) -> ColumnElement[bool]:
    """True of a queued run that a worker which knows these jobs could start now."""
    return READY & ~runs.c.awaits_limit & NOT_PAUSED & of_jobs(jobs, unindexed(runs.c.job))


def of_jobs(names: Collection[str], job: ColumnElement[str] = runs.c.job) -> ColumnElement[bool]:
    # Written into the statement, which is prepared once. A job's name has no character that needs quoting.
    return job.in_([literal_column(f"'{name}'") for name in sorted(names)]) if names else false()


def any_run(db: Session, *conditions: ColumnElement[bool]) -> bool:
    return bool(db.scalar(select(exists().where(*conditions))))


def job_names(db: Session) -> Sequence[str]:
    """Of all the runs in the ledger, ended or not."""
    return db.scalars(_job_names()).all()


@cache
def _job_names() -> Select[*tuple[Any, ...]]:
    """Steps through the index from one name to the next, reading none of their runs."""
    names = select(func.min(runs.c.job).label("name")).cte("names", recursive=True)
    following = select(func.min(runs.c.job)).where(runs.c.job > names.c.name).correlate(names).scalar_subquery()
    names = names.union_all(select(following).where(names.c.name.is_not(None)))
    return select(names.c.name).where(names.c.name.is_not(None))
