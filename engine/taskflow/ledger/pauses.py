"""Pauses, which hold across hosts and restarts. Maintenance mode is one."""

from datetime import datetime

from sqlalchemy import delete, exists, select
from sqlalchemy.orm import Session

from taskflow.base.options import queue_name
from taskflow.database import after_commit, upsert
from taskflow.database.schema import db_now
from taskflow.ledger.start_window import outwait_pause
from taskflow.ledger.tables import pauses, runs

MAINTENANCE = "maintenance"
_QUEUE_PAUSE = "queue:"

#: True of a run that neither a pause of its queue nor maintenance mode keeps waiting.
NOT_PAUSED = ~exists().where(pauses.c.name == _QUEUE_PAUSE + runs.c.queue) & (
    runs.c.in_maintenance | ~exists().where(pauses.c.name == MAINTENANCE)
)


def queue_pause(queue: str) -> str:
    """The name of this queue's pause."""
    return _QUEUE_PAUSE + queue_name(queue)


def set_pause(db: Session, name: str) -> bool:
    """False means that it was paused already. Once the commit has returned, no run that it covers starts."""
    if name == MAINTENANCE or name.startswith(_QUEUE_PAUSE):
        after_commit(db, outwait_pause)
    statement = upsert(pauses).values(name=name, since=db_now()).on_conflict_do_nothing()
    return db.scalar(statement.returning(pauses.c.name)) is not None


def clear_pause(db: Session, name: str) -> bool:
    """False means that it was not paused."""
    return db.scalar(delete(pauses).where(pauses.c.name == name).returning(pauses.c.name)) is not None


def has_pause(db: Session, name: str) -> bool:
    return db.scalar(select(pauses.c.name).where(pauses.c.name == name)) is not None


def all_pauses(db: Session) -> dict[str, datetime]:
    """Every pause, and since when."""
    return {row.name: row.since for row in db.execute(select(pauses))}


def paused_queues(db: Session) -> set[str]:
    return {name.removeprefix(_QUEUE_PAUSE) for name in all_pauses(db) if name.startswith(_QUEUE_PAUSE)}
