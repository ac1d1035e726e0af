"""Whose turn it is, among the runs of an entry that go one at a time: by slot, and then those that have none.

A catch-up can be a day of seconds long, so each question here reads only the front of an index.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    ColumnElement,
    ScalarSelect,
    Update,
    bindparam,
    case,
    exists,
    false,
    func,
    literal,
    select,
    true,
    union_all,
    update,
)
from sqlalchemy.orm import Session

from taskflow.clock import END_OF_TIME
from taskflow.database.schema import Instant
from taskflow.ledger.requests import TURN_GATE
from taskflow.ledger.tables import IS_STOPPING, LIVE, runs, stopping

#: Runs that may overlap can be ahead of the first one that may not. Only so many are looked at.
_FRONT = 20
_LAST_SLOT = literal(datetime(END_OF_TIME, 1, 1, tzinfo=UTC), Instant)
_other = runs.alias("other")
_COUNTS = ~_other.c.may_overlap
_WAITS, _ADMITTED = (_other.c.awaits_limit == each for each in (true(), false()))
_HAS_SLOT = _other.c.slot.is_not(None)
# Asked one after the other, since each has an index of its own. A run passes from the first to the second.
_BLOCKING = [runs.c.schedule.is_not(None) & ~runs.c.may_overlap & each for each in (LIVE, IS_STOPPING)]


def _live(entry: ColumnElement[str]) -> ColumnElement[bool]:
    return (_other.c.schedule == entry) & _other.c.finished_at.is_(None)


def _first(column: ColumnElement[Any], *conditions: ColumnElement[bool]) -> ScalarSelect[Any]:
    # Not EXISTS, for which PostgreSQL would scan the table in the hope of an early match.
    in_order = select(column).where(_COUNTS, *conditions).order_by(_other.c.slot, _other.c.id)
    return in_order.limit(1).correlate_except(_other).scalar_subquery()


def _its_turn() -> ColumnElement[bool]:
    mine = _live(runs.c.schedule)
    slot = _first(_other.c.slot, mine, _WAITS, _HAS_SLOT)
    triggered = _first(_other.c.id, mine, _WAITS, ~_HAS_SLOT)
    is_first = (runs.c.slot <= func.coalesce(slot, _LAST_SLOT)) | (
        runs.c.slot.is_(None) & slot.is_(None) & (runs.c.id <= func.coalesce(triggered, runs.c.id))
    )
    # No join: an empty table has no statistics, so PostgreSQL might start from the runs.
    its_entry = select(_other.c.schedule).where(_other.c.id == stopping.c.run_id, _COUNTS).correlate_except(_other)
    still_stopping = exists().where(stopping.c.run_id != runs.c.id, its_entry.scalar_subquery() == runs.c.schedule)
    return _first(_other.c.id, mine, _ADMITTED).is_(None) & is_first & ~still_stopping


#: True of a run that waits at a gate, unless another run of its entry has to go first.
ITS_TURN = ~runs.c.in_turn | _its_turn()


def leaders(entry: ColumnElement[str]) -> list[ScalarSelect[int]]:
    """The ids, or NULL, of its first admitted run, its first waiting one, and the first slot that waits its turn."""
    kinds = (_ADMITTED, _WAITS, _WAITS & _HAS_SLOT & _other.c.in_turn)
    return [_first(_other.c.id, _live(entry), kind) for kind in kinds]


def at_the_front(entry: ColumnElement[str]) -> ColumnElement[bool]:
    """True of the few waiting runs of this entry whose turn it could be."""
    first = func.coalesce(_first(_other.c.slot, _live(entry), _WAITS, _HAS_SLOT), _LAST_SLOT)
    ahead = runs.alias("ahead")
    line = select(ahead.c.id).where(ahead.c.schedule == entry, ahead.c.finished_at.is_(None), ahead.c.awaits_limit)
    line = line.order_by(ahead.c.slot, ahead.c.id).limit(_FRONT).correlate_except(ahead)
    fronts = (line.where(each).subquery() for each in (ahead.c.slot <= first, ahead.c.slot.is_(None)))
    return runs.c.id.in_(union_all(*(select(each.c.id) for each in fronts)))


def unblock_all(db: Session) -> int:
    return sum(len(db.connection().execute(_unblocking(each).returning(runs.c.id)).all()) for each in _BLOCKING)


def unblock(db: Session, run_id: int) -> None:
    db.execute(_unblocking(_BLOCKING[0]).where(runs.c.id == run_id))


def unblock_older(db: Session, limits: Mapping[str, datetime]) -> None:
    """For each of these entries, the runs that were created by that time."""
    expired = (runs.c.schedule == bindparam("entry")) & (runs.c.created_at <= bindparam("limit"))
    given = [{"entry": entry, "limit": limit} for entry, limit in limits.items()]
    for blocking in _BLOCKING if given else ():
        db.connection().execute(_unblocking(blocking).where(expired), given)


def _unblocking(blocking: ColumnElement[bool]) -> Update:
    # A run that still waits its turn keeps its place in the order.
    return (
        update(runs)
        .where(blocking, ~(runs.c.awaits_limit & runs.c.in_turn & (runs.c.attempt == 0)))
        .values(
            may_overlap=True,
            gate=case((runs.c.gate.startswith(TURN_GATE) & ~runs.c.awaits_limit, None), else_=runs.c.gate),
        )
    )
