"""Which live runs block an entry's slots. A block is its run, so none is left behind."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from sqlalchemy import bindparam, case, func, select, update
from sqlalchemy.orm import Session

from shared.queue.requests import TURN_GATE
from shared.queue.tables import LIVE, runs
from shared.schedule.decisions import HICCUP, LiveRun
from shared.schedule.entry import Entry

_BLOCKING = runs.c.schedule.is_not(None) & LIVE & ~runs.c.lifted
# A run that still waits its turn keeps its place in the order.
_LIFT = (
    update(runs)
    .where(_BLOCKING, ~(runs.c.held & runs.c.in_turn & (runs.c.attempt == 0)))
    .values(lifted=True, gate=case((runs.c.gate.startswith(TURN_GATE) & ~runs.c.held, None), else_=runs.c.gate))
)


def lift_all(db: Session) -> int:
    return len(db.connection().execute(_LIFT.returning(runs.c.id)).all())


def lift_expired(db: Session, entries: Iterable[Entry], now: datetime) -> None:
    limited = [
        {"entry": each.name, "limit": now - timedelta(seconds=each.block_seconds)}
        for each in entries
        if each.block_seconds
    ]
    if limited:
        expired = (runs.c.schedule == bindparam("entry")) & (runs.c.created_at <= bindparam("limit"))
        db.connection().execute(_LIFT.where(expired), limited)


def blockers(db: Session, names: Sequence[str]) -> dict[str, LiveRun]:
    in_turn = runs.c.in_turn & runs.c.slot.is_not(None)
    first = (func.min(runs.c.id), func.min(runs.c.slot).filter(in_turn), func.min(runs.c.created_at).filter(in_turn))
    query = select(runs.c.schedule, *first).where(runs.c.schedule.in_(names), _BLOCKING).group_by(runs.c.schedule)
    return {
        name: LiveRun(run_id, catching_up=slot is not None and queued_at - slot > HICCUP)
        for name, run_id, slot, queued_at in db.execute(query)
    }
