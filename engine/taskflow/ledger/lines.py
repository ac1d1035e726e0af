"""The lines in which runs wait to be admitted. All the runs of a line count against the same limits.

So only a line's front matters, and every question here steps from one front to the next, reading no backlog.
"""

from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    FromClause,
    Integer,
    ScalarSelect,
    Select,
    SmallInteger,
    Text,
    bindparam,
    case,
    exists,
    func,
    literal_column,
    select,
)
from sqlalchemy.orm import Session

from taskflow.database.for_each import ForEach
from taskflow.database.schema import Instant, among, db_now, unindexed
from taskflow.ledger.backlog import READY
from taskflow.ledger.bookmarks import LONG_AGO, bookmarks
from taskflow.ledger.claims import Claim
from taskflow.ledger.entry_order import ITS_TURN, at_the_front
from taskflow.ledger.misfits import may_fit_shape
from taskflow.ledger.pauses import NOT_PAUSED
from taskflow.ledger.requests import TURN_GATE
from taskflow.ledger.tables import QUEUED, is_in_line, keeps_order, line_of, runs, state_guard
from taskflow.ledger.watermarks import above_watermark, watermarks


class Waiter(NamedTuple):
    id: int
    job: str
    gate: str
    rate_key: str | None
    keys: str | None
    order_key: str | None
    queue: str
    priority: int
    run_at: datetime

    @property
    def line(self) -> str:
        return line_name(self)


def line_name(run: Waiter | Claim) -> str:
    """Among the lines at its gate, as `line_of` spells it."""
    return "" if run.order_key else f"{run.rate_key or ''} {run.keys or ''} {run.queue}"


def queue_of(line: str) -> str:
    return line.rpartition(" ")[2]


WAITERS = select(*runs.c[Waiter._fields])
# A suspended run awaits its limit too, and so has given up its place.
MAY_BE_ADMITTED = (
    runs.c.awaits_limit & state_guard(QUEUED) & READY & NOT_PAUSED & may_fit_shape(bindparam("shape", type_=Text))
)
IN_LINE_ORDER = (runs.c.priority.desc(), runs.c.run_at, runs.c.id)
_JOB, _ONE = bindparam("name", type_=Text), literal_column("1", Integer)
_TOP, _SINCE = bindparam("top", 0, type_=SmallInteger), bindparam("since", LONG_AGO, type_=Instant)
_ANY_PRIORITY = literal_column("32767", SmallInteger)
NO_LINE = literal_column("''", Text)
_other = runs.alias("in_line")


def in_line(gate: ColumnElement[str], line: ColumnElement[str]) -> ColumnElement[bool]:
    """True of the runs of the job `name` that could be admitted from this line. Give it `in_lines_of`."""

    def is_here(run: FromClause) -> ColumnElement[bool]:
        its = is_in_line(run) & (run.c.job == _JOB) & (run.c.gate == gate) & (line_of(run) == line)
        return its & above_watermark("waiting", run)

    # A scan can begin at a time only if it also begins at a priority. No run of a higher one is passed for that.
    higher = exists().where(is_here(_other), _other.c.priority > _TOP, _other.c.run_at <= db_now())
    top = case((higher.correlate_except(_other), _ANY_PRIORITY), else_=_TOP)
    return is_here(runs) & (runs.c.priority <= top) & (runs.c.run_at >= _SINCE) & MAY_BE_ADMITTED


def in_lines_of(job: str, shape: str, queues: Collection[str]) -> dict[str, Any]:
    """The parameters of `in_line`, for lines that lead to these queues."""
    marks = bookmarks()
    lanes = [each for each in marks.due_lanes() if each.awaits_limit and each.queue in queues]
    begins = {
        "top": max((each.priority for each in lanes), default=0),
        "since": min([marks.fresh().run_at, *(marks.first_in(each).run_at for each in lanes)]),
    }
    return {"name": job, "shape": shape, **begins, **watermarks([job])}


def first_in_order(job: ColumnElement[str], *which: ColumnElement[bool]) -> ScalarSelect[int]:
    """Of the first order key among these: the run that has its turn, or else the one that is next."""
    theirs = select(_other.c.id).where(keeps_order(_other), _other.c.job == job, *which)
    theirs = theirs.where(above_watermark("ordered", _other))
    in_order = theirs.order_by(_other.c.order_key, _other.c.has_turn.desc(), _other.c.id)
    return in_order.limit(_ONE).correlate_except(_other).scalar_subquery()


def head_of(job: ColumnElement[str], order_key: ColumnElement[str]) -> ScalarSelect[int]:
    return first_in_order(job, _other.c.order_key == order_key)


def line_after(
    line: ColumnElement[str], gate: ColumnElement[str], unless: Callable[[FromClause], ColumnElement[bool]]
) -> ScalarSelect[str]:
    """The next one at this gate of the job `name` that has a due run. It is empty if `unless` is true of the first."""
    name = case((unless(_other), NO_LINE), else_=line_of(_other))
    return _first_due(_other.c.gate == gate, line_of(_other) > line, its=name)


def any_due_outside_the_lines_of(gate: ColumnElement[str]) -> ColumnElement[bool]:
    """Whether the job `name` has a due run at another gate, or with an order key."""
    elsewhere = (_other.c.gate < gate, _other.c.gate > gate, (_other.c.gate == gate) & (line_of(_other) == NO_LINE))
    return func.coalesce(*map(_first_due, elsewhere)).is_not(None)


def fronts(db: Session, job: str) -> list[Waiter]:
    """The first due run of each of the job's lines, and the head of each order key if that is waiting."""
    found = _waiters(db, _FRONTS, job)
    ordered = _waiters(db, _HEADS, job) if any(each.order_key for each in found) else []
    return [*(each for each in found if not each.order_key), *ordered]


def read_lines(
    db: Session, job: str, shape: str, wanted: Sequence[tuple[Waiter, int]], *, locking: bool
) -> list[Waiter]:
    """From the line of each of these runs, so many of the first."""
    found: list[Waiter] = []
    given = in_lines_of(job, shape, {run.queue for run, _ in wanted})
    for of_entries in (False, True):
        keys = [
            {"at_gate": run.gate, "line": run.line, "most": most}
            for run, most in wanted
            if run.gate.startswith(TURN_GATE) == of_entries
        ]
        found += map(Waiter._make, _reading(of_entries, locking).rows(db, keys, **given))
    return found


@cache
def _reading(of_entries: bool, locking: bool) -> ForEach:
    def front(
        at_gate: ColumnElement[str], line: ColumnElement[str], most: ColumnElement[int]
    ) -> Select[*tuple[Any, ...]]:
        here: ColumnElement[bool]
        if of_entries:  # whose order is that of the slots, which the gate's index does not have
            here = at_the_front(func.substr(at_gate, len(TURN_GATE) + 1)) & MAY_BE_ADMITTED
            here &= (unindexed(runs.c.job) == _JOB) & (unindexed(runs.c.gate) == at_gate) & (line_of(runs) == line)
        else:
            here = in_line(at_gate, line)
        first = WAITERS.where(here, ITS_TURN).order_by(*IN_LINE_ORDER).limit(most)
        return first.with_for_update(skip_locked=True) if locking else first

    return ForEach(front, at_gate=Text(), line=Text(), most=Integer())


def _waiters(db: Session, ids: Select[*tuple[Any, ...]], job: str) -> list[Waiter]:
    found = db.connection().scalars(ids, {"name": job, **watermarks([job])}).all()
    return list(map(Waiter._make, db.connection().execute(_WAITING, {"ids": found}))) if found else []


def _stepping(first: ScalarSelect[int], following: Callable[[], ColumnElement[int]]) -> Select[*tuple[Any, ...]]:
    """The ids that `following` leads to, which reads the last one's row as `runs`."""
    found = select(first.label("id")).cte("found", recursive=True)
    # Not a join, which a planner that takes the table for small would make by reading all of it.
    step = select(following()).where(runs.c.id == found.c.id).correlate(found).scalar_subquery()
    found = found.union_all(select(step).where(found.c.id.is_not(None)))
    return select(found.c.id).where(found.c.id.is_not(None))


def _first_due(*after: ColumnElement[bool], its: ColumnElement[Any] = _other.c.id) -> ScalarSelect[Any]:
    it = _other.c
    waiting = is_in_line(_other) & (it.job == _JOB) & above_watermark("waiting", _other)
    due = select(its).where(waiting, it.run_at <= db_now(), *after)
    in_order = due.order_by(it.gate, line_of(_other), it.priority.desc(), it.run_at, it.id)
    return in_order.limit(_ONE).correlate_except(_other).scalar_subquery()


_FRONTS = _stepping(
    _first_due(),
    lambda: func.coalesce(
        _first_due(_other.c.gate == runs.c.gate, line_of(_other) > line_of(runs)),
        _first_due(_other.c.gate > runs.c.gate),
    ),
)
_HEADS = _stepping(first_in_order(_JOB), lambda: first_in_order(_JOB, _other.c.order_key > runs.c.order_key))
_WAITING = WAITERS.where(among(runs.c.id, "ids"), runs.c.awaits_limit, state_guard(QUEUED), runs.c.run_at <= db_now())
