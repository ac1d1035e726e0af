"""Counting the ends of runs. At any moment, each that is not yet tallied is in its run's row or kept, never both."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Text, case, func, insert, literal_column, select, union_all
from sqlalchemy.orm import Session

from taskflow.database import set_local
from taskflow.database.schema import among, epoch_milliseconds
from taskflow.ledger.tables import ATTEMPT_FAILED, CANCELLED, DONE, FAILED, SKIPPED, attempts, runs
from taskflow.ledger.tally_tables import kept_endings, tally_mark

OUTCOMES = (DONE, FAILED, SKIPPED, CANCELLED)
WAIT, RUN = "wait", "run"
#: It is counted like a state, when the attempt ends, whatever becomes of its run.
FAILED_ATTEMPT = "failed attempt"
EPOCH = datetime.fromtimestamp(0, UTC)
UNBOUNDED = 2**62
_STEPS = (10, 12, 15, 20, 25, 30, 40, 50, 60, 80)
#: Where the buckets of lengths end, in milliseconds: ten in each decade up to nine days, and some round times.
BOUNDS = (
    *sorted({step * 10**decade // 10 for decade in range(9) for step in _STEPS} | {1_800_000, 3_600_000, 21_600_000}),
    UNBOUNDED,
)

#: The entries that call a function or a shell all share these jobs, so each counts under its own name.
SHARED_JOBS = ("schedule:call", "schedule:exec")
COUNTED_AS = case((runs.c.job.in_(SHARED_JOBS), func.coalesce(runs.c.schedule, runs.c.job)), else_=runs.c.job)
_ENDINGS = select(COUNTED_AS.label("job"), runs.c.state, runs.c.run_at, runs.c.started_at, runs.c.finished_at).where(
    runs.c.slots.is_(None) | (runs.c.attempt > 0)  # a row of skipped slots was never a run
)
_FAILED_ATTEMPTS = select(
    select(COUNTED_AS).where(runs.c.id == attempts.c.run_id).scalar_subquery(),
    literal_column(f"'{FAILED_ATTEMPT}'", Text),
    attempts.c.started_at.label("run_at"),
    *attempts.c["started_at", "finished_at"],
).where(ATTEMPT_FAILED)
# A mark that is moving meanwhile only has too many kept, and those behind the mark are never read.
_MARK = func.coalesce(select(tally_mark.c.tallied_until).scalar_subquery(), EPOCH)
_KEPT = kept_endings.c[*_ENDINGS.selected_columns.keys()]


class Tally(NamedTuple):
    """The columns of those names."""

    job: str
    start: int
    measure: str
    bound: int
    runs: int
    milliseconds: int = 0
    shortest: int = 0
    longest: int = 0

    def plus(self, other: "Tally") -> "Tally":
        extremes = min(self.shortest, other.shortest), max(self.longest, other.longest)
        return Tally(*self[:4], self.runs + other.runs, self.milliseconds + other.milliseconds, *extremes)


def counted_as(job: str, schedule: str | None) -> str:
    """The name that a run is tallied under."""
    return schedule if schedule and job in SHARED_JOBS else job


def keep_endings(db: Session, which: ColumnElement[bool], *, to_delete: bool = False) -> ColumnElement[bool]:
    """Lock these runs, so that they may lose their `finished_at` or be deleted. Returns what is true of just those."""
    ids = db.scalars(select(runs.c.id).where(which).order_by(runs.c.id).with_for_update(of=runs)).all()
    locked = among(runs.c.id, "kept", ids)
    if not ids:
        return locked
    db.execute(insert(kept_endings).from_select(list(_KEPT), _ENDINGS.where(locked, runs.c.finished_at > _MARK)))
    if to_delete:
        theirs = _FAILED_ATTEMPTS.where(among(attempts.c.run_id, "kept", ids), attempts.c.finished_at > _MARK)
        db.execute(insert(kept_endings).from_select(list(_KEPT), theirs))
    return locked


def count_endings(
    db: Session, width: int, after: datetime, until: datetime | None = None, *, job: str | None = None
) -> Iterator[Tally]:
    """In stretches of this many seconds, or with 0 in sum. Several tallies may be of the same thing."""
    set_local(db.connection(), jit="off")  # compiling the search for a bucket would take longer than running it
    both = union_all(_ENDINGS.where(runs.c.state.in_(OUTCOMES)), _FAILED_ATTEMPTS, select(*_KEPT)).subquery()
    due, started, finished = map(epoch_milliseconds, (both.c.run_at, both.c.started_at, both.c.finished_at))
    lengths = ((started - due).label(WAIT), (finished - started).label(RUN))
    stretch = finished // (width * 1000) * width if width else literal_column("0", BigInteger)
    each = select(both.c.job, both.c.state, stretch.label("start"), *lengths)
    each = each.where(both.c.finished_at > after, *([both.c.finished_at <= until] if until else []))
    # Or the lengths would be worked out again for each comparison with a bound.
    ends = (each if job is None else each.where(both.c.job == job)).cte("ends").prefix_with("MATERIALIZED")
    bounds = (literal_column(_bound_of(f"ends.{name}"), BigInteger).label(f"{name}_bound") for name in (WAIT, RUN))
    keys = (ends.c.job, ends.c.state, ends.c.start, *bounds)
    positive = (case((ends.c[name] > 0, ends.c[name]), else_=0) for name in (WAIT, RUN))
    sums = (of(length) for length in positive for of in (func.sum, func.min, func.max))
    counted = db.execute(select(*keys, func.count(), *sums).group_by(*keys))
    for name, state, start, wait_bound, run_bound, count, *measured in counted:
        yield Tally(name, start, state, 0, count)
        if state in (DONE, FAILED):  # the others may have ended long after their last attempt, or have had none
            yield Tally(name, start, WAIT, wait_bound, count, *map(int, measured[:3]))
            yield Tally(name, start, RUN, run_bound, count, *map(int, measured[3:]))


def end_of_batch(db: Session, after: datetime, size: int) -> datetime | None:
    """The time by which over `size` more runs had ended in any one state, if they have."""
    later = select(runs.c.finished_at).where(runs.c.finished_at > after)
    last = later.order_by(runs.c.finished_at).offset(size).limit(1)
    ends = db.execute(select(*(last.where(runs.c.state == state).scalar_subquery() for state in OUTCOMES))).one()
    return min(filter(None, ends), default=None)


def _bound_of(length: str, bounds: tuple[int, ...] = BOUNDS) -> str:
    """A binary search, written out. As an expression of SQLAlchemy's it would take longer to build than to run."""
    if len(bounds) == 1:
        return str(bounds[0])
    lower, upper = bounds[: len(bounds) // 2], bounds[len(bounds) // 2 :]
    return f"CASE WHEN {length} > {lower[-1]} THEN {_bound_of(length, upper)} ELSE {_bound_of(length, lower)} END"
