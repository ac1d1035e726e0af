"""The order keys whose runs wait behind one that is not about to end."""

from dataclasses import dataclass

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from taskflow.database.schema import db_now
from taskflow.history import Run, get_runs
from taskflow.ledger.lines import head_of
from taskflow.ledger.tables import FAILED, LIVE, QUEUED, SUSPENDED, keeps_order, runs, state_guard

_line = runs.alias("line")
_WAITING = func.count().filter(_line.c.finished_at.is_(None))
_BLOCKS = state_guard(FAILED) | state_guard(SUSPENDED) | (state_guard(QUEUED) & (runs.c.run_at > db_now()))


@dataclass(frozen=True)
class BlockedKey:
    #: It has failed for good, is suspended, or waits for its time. The key itself may be stored only as a hash.
    head: Run
    waiting: int


def blocked_keys(db: Session, *, limit: int) -> list[BlockedKey]:
    """Those behind a failed run first, since they need a person, and then the longest lines."""
    keys = (_line.c.job, _line.c.order_key)
    lines = select(*keys, _WAITING.label("live")).where(keeps_order(_line)).group_by(*keys).having(func.count() > 1)
    line = lines.subquery()
    heads = select(head_of(line.c.job, line.c.order_key).label("id"), line.c.live).where(line.c.live > 0).subquery()
    blocked = select(runs.c.id, heads.c.live, LIVE).join_from(heads, runs, runs.c.id == heads.c.id).where(_BLOCKS)
    rows = db.execute(blocked.order_by(LIVE, heads.c.live.desc(), runs.c.id).limit(limit)).all()
    found = {run.id: run for run in get_runs(db, [row.id for row in rows])}
    return [BlockedKey(found[head], live - is_live) for head, live, is_live in rows if head in found and live > is_live]


def waiting_behind(db: Session, run: Run) -> int:
    """How many runs wait for this one, if it is the head of an order key."""
    if run.finished_at and run.state != FAILED:
        return 0
    same_key = (_line.c.job == runs.c.job, _line.c.order_key == runs.c.order_key, _line.c.id != runs.c.id)
    behind = select(_WAITING).where(keeps_order(_line), *same_key).scalar_subquery()
    return db.scalar(select(behind).where(runs.c.id == run.id, runs.c.id == head_of(runs.c.job, runs.c.order_key))) or 0
