"""Switches that hold across hosts and restarts: maintenance mode and pauses."""

from datetime import datetime

from sqlalchemy import delete, exists, select
from sqlalchemy.orm import Session

from taskflow.base.options import queue_name
from taskflow.database import upsert
from taskflow.database.schema import db_now
from taskflow.ledger.tables import runs, switches

MAINTENANCE = "maintenance"
_QUEUE_PAUSE = "queue:"

#: True of a run that neither a pause of its queue nor maintenance mode keeps waiting.
NOT_SWITCHED_OFF = ~exists().where(switches.c.name == _QUEUE_PAUSE + runs.c.queue) & (
    runs.c.in_maintenance | ~exists().where(switches.c.name == MAINTENANCE)
)


def queue_pause(queue: str) -> str:
    """The name of the switch that pauses this queue."""
    return _QUEUE_PAUSE + queue_name(queue)


def turn_on(db: Session, name: str) -> bool:
    """False means that it was on already."""
    statement = upsert(switches).values(name=name, since=db_now()).on_conflict_do_nothing()
    return db.scalar(statement.returning(switches.c.name)) is not None


def turn_off(db: Session, name: str) -> bool:
    """False means that it was off already."""
    return db.scalar(delete(switches).where(switches.c.name == name).returning(switches.c.name)) is not None


def is_on(db: Session, name: str) -> bool:
    return db.scalar(select(switches.c.name).where(switches.c.name == name)) is not None


def switched_on(db: Session) -> dict[str, datetime]:
    """Every switch that is on, and since when."""
    return {row.name: row.since for row in db.execute(select(switches))}


def paused_queues(db: Session) -> set[str]:
    return {name.removeprefix(_QUEUE_PAUSE) for name in switched_on(db) if name.startswith(_QUEUE_PAUSE)}
