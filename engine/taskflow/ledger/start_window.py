"""A worker starts a job only within a short time of asking the ledger, and otherwise asks again.

So whoever cancels or pauses has only to wait out that time, and a short job's start needs no statement of its own.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sqlalchemy import exists, func, select

from taskflow.database import reading
from taskflow.database.schema import db_now
from taskflow.ledger.leases import WORKER
from taskflow.ledger.tables import leases, runs, stopping

START_SECONDS = 0.5
_put_off = ContextVar("put_off", default=False)


def outwait_pause() -> None:
    """After a pause has committed. A claim that did not see it may itself have yet to commit."""
    with reading() as db:
        any_worker = db.scalar(select(exists().where(leases.c.kind == WORKER)))
    time.sleep(START_SECONDS if any_worker else 0)


def outwait_cancels() -> None:
    """After cancels have committed. Only a run that was claimed just before them makes it wait."""
    if _put_off.get():
        return
    claimed_at = select(runs.c.started_at).where(runs.c.id == stopping.c.run_id).scalar_subquery()
    with reading() as db:
        latest, now = db.execute(
            select(func.max(claimed_at), db_now()).join_from(stopping, leases).where(leases.c.kind == WORKER)
        ).one()
    if latest:
        time.sleep(min(max(START_SECONDS - (now - latest).total_seconds(), 0), START_SECONDS))


@contextmanager
def waiting_once() -> Iterator[None]:
    """Around many cancels. While it waited after each, the workers would start the next."""
    token = _put_off.set(True)
    try:
        yield
    finally:
        _put_off.reset(token)
    outwait_cancels()
