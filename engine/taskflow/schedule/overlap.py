"""Which runs block an entry's slots: the live ones, and those whose thread has yet to stop."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from itertools import chain

from sqlalchemy import ColumnElement, Update, bindparam, case, select, update
from sqlalchemy.orm import Session

from taskflow.database.schema import among, unindexed
from taskflow.ledger.entry_order import leaders
from taskflow.ledger.requests import TURN_GATE
from taskflow.ledger.tables import IS_STOPPING, LIVE, runs, stopping
from taskflow.schedule.decisions import HICCUP, LiveRun
from taskflow.schedule.entry import Entry
from taskflow.schedule.tables import entries

# Asked one after the other, since each has an index of its own. A run passes from the first to the second.
_BLOCKING = [runs.c.schedule.is_not(None) & ~runs.c.may_overlap & each for each in (LIVE, IS_STOPPING)]


def unblock_all(db: Session) -> int:
    return sum(len(db.connection().execute(_unblocking(each).returning(runs.c.id)).all()) for each in _BLOCKING)


def unblock(db: Session, run_id: int) -> None:
    db.execute(_unblocking(_BLOCKING[0]).where(runs.c.id == run_id))


def unblock_expired(db: Session, defined: Iterable[Entry], now: datetime) -> None:
    limited = [
        {"entry": each.name, "limit": now - timedelta(seconds=each.block_seconds)}
        for each in defined
        if each.block_seconds
    ]
    expired = (runs.c.schedule == bindparam("entry")) & (runs.c.created_at <= bindparam("limit"))
    for blocking in _BLOCKING if limited else ():
        db.connection().execute(_unblocking(blocking).where(expired), limited)


def blockers(db: Session, names: Sequence[str]) -> dict[str, LiveRun]:
    """It reads a few runs of each entry, however long its catch-up is."""
    leading = db.execute(select(*leaders(entries.c.name)).where(entries.c.name.in_(names))).all()
    # Read second, since a run passes from the live ones to these.
    ids = [*filter(None, chain.from_iterable(leading)), *db.scalars(select(stopping.c.run_id))]
    columns = select(runs.c.schedule, runs.c.id, runs.c.in_turn, runs.c.slot, runs.c.created_at)
    these = columns.where(among(runs.c.id, "ids", ids), ~runs.c.may_overlap, unindexed(runs.c.schedule).in_(names))
    found: dict[str, LiveRun] = {}
    for run in db.execute(these.order_by(runs.c.id)) if ids else ():
        first = found.setdefault(run.schedule, LiveRun(run.id, catching_up=False))
        if run.in_turn and run.slot and run.created_at - run.slot > HICCUP:
            found[run.schedule] = first._replace(catching_up=True)
    return found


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
