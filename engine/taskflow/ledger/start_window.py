"""A worker starts a job only within a short time of asking the ledger, and otherwise asks again.

So whoever cancels or pauses has only to wait out that time, and a short job's start needs no statement of its own.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sqlalchemy import select

from taskflow.base.context_vars import Bound
from taskflow.database import reading
from taskflow.database.schema import db_now
from taskflow.ledger.leases import WORKER, Lease
from taskflow.ledger.tables import leases, runs, stopping

START_SECONDS = 0.5
#: A window that was widened narrows again once no start has been late for this long.
CALM_SECONDS = 60
_DETAIL = "start_seconds"
_put_off = ContextVar("put_off", default=False)


class StartWindow:
    """A worker whose starts are late widens its window. It uses no more than its lease has told everyone to wait."""

    def __init__(self, lease: Lease, clock: Callable[[], float], on_change: Callable[[], None]) -> None:
        self._lease, self._clock, self._on_change = lease, clock, on_change
        self._late_at = -math.inf
        self._lock = threading.RLock()  # which is released again if an interruption leaks it

    def seconds(self) -> float:
        with self._lock:
            calm = self._clock() - self._late_at
            if calm > CALM_SECONDS + self._lease.seconds:  # by when no claim has the wide one any more
                self._lease.details.pop(_DETAIL, None)
            told = (each.get(_DETAIL, START_SECONDS) for each in (self._lease.details, self._lease.stored_details))
            return START_SECONDS if calm > CALM_SECONDS else min(told)

    def widen(self, too_short: float) -> None:
        """Up to half a lease, after which the run may be another worker's."""
        with self._lock:
            self._late_at, wider = self._clock(), min(2 * too_short, self._lease.seconds / 2)
            self._lease.details[_DETAIL] = max(wider, self._lease.details.get(_DETAIL, START_SECONDS))
        self._on_change()


def outwait_pause() -> None:
    """After a pause has committed. A claim that did not see it may itself have yet to commit."""
    with reading() as db:
        workers = db.scalars(select(leases.c.details).where(leases.c.kind == WORKER)).all()
    time.sleep(max((each.get(_DETAIL, START_SECONDS) for each in workers), default=0))


def outwait_cancels() -> None:
    """After cancels have committed. Only a run that was claimed just before them makes it wait."""
    if _put_off.get():
        return
    claimed_at = select(runs.c.started_at).where(runs.c.id == stopping.c.run_id).scalar_subquery()
    cancelled = select(leases.c.details, claimed_at, db_now()).join_from(stopping, leases)
    with reading() as db:
        rows = db.execute(cancelled.where(leases.c.kind == WORKER)).all()
    left = (details.get(_DETAIL, START_SECONDS) - max((now - at).total_seconds(), 0) for details, at, now in rows)
    time.sleep(max([0, *left]))


@contextmanager
def waiting_once() -> Iterator[None]:
    """Around many cancels. While it waited after each, the workers would start the next."""
    with Bound(_put_off, True):
        yield
    outwait_cancels()
