"""What a worker does about its jobs' connections: it gives back the spare ones, and sees that a wait costs no try."""

import time
from typing import Any

from sqlalchemy import QueuePool

from taskflow.database.elastic_pool import SHARES, ElasticPool
from taskflow.database.full_server import JOB_SECONDS, before_the_app_connects, fullness, waits_for_room
from taskflow.database.host_engine import apps_engine
from taskflow.database.pools import shared_pool
from taskflow.database.transactions import autocommit
from taskflow.hosting import current_host
from taskflow.jobs.attempt import running_attempt
from taskflow.ledger.claims import cut_short

LOOK_SECONDS = 2
#: Well before the wait would end in an error. Another worker may have a connection.
HAND_BACK_SECONDS = JOB_SECONDS / 2


class SpareConnections:
    def __init__(self) -> None:
        self._look_at = 0.0
        before_the_app_connects()[:] = [_open_one_of_ours]

    def give_back(self, *, is_busy: bool = False) -> None:
        """In a service loop. Those that are no longer needed, and on a crowded server some that are."""
        ours = shared_pool().writer.pool
        if not isinstance(ours, ElasticPool):
            return
        ours.shrink(least=1 if is_busy and current_host().engine else 0)
        theirs = _pool_of_the_app()
        if time.monotonic() >= self._look_at and (ours.size() > 1 or (theirs and _idle_in(theirs))):
            self._look_at = time.monotonic() + LOOK_SECONDS
            with autocommit() as connection:
                is_crowded = fullness(lambda query: connection.exec_driver_sql(query).scalar()) > SHARES[0]
            if is_crowded:
                ours.give_way()
                if theirs:
                    _close_idle(theirs)


def excuse_waits(now: float) -> bool:
    """A wait for room on the server is no part of an attempt's timeout. Returns whether any timeout has moved."""
    longest: dict[Any, float] = {}
    for wait in waits_for_room():
        attempt = wait.context.copy().run(running_attempt)
        if attempt and attempt.interrupted:  # which reaches no thread that the job has handed work to
            wait.is_called_off = True
        elif attempt and not attempt.outcome:
            longest[attempt] = max(longest.get(attempt, 0), now - wait.excused_until)
            wait.excused_until = now
            if now - wait.since > HAND_BACK_SECONDS and attempt.claim.tries != 1:
                attempt.end(cut_short(attempt.claim, f"It waited in vain for a database connection: {wait.cause}"))
    for attempt, seconds in longest.items():
        attempt.overdue_at += seconds
    return bool(longest)


def trouble(patience: float) -> str | None:
    """As a phrase, if a job has waited this long."""
    long_ago = time.monotonic() - patience
    cause = next((each.cause for each in waits_for_room() if each.since < long_ago), None)
    return cause and f"has jobs that wait for a database connection: {cause}"


def _open_one_of_ours() -> None:
    """Jobs that had filled the server with the app's connections would all wait for one to dispatch on, for good."""
    if running_attempt() and isinstance(ours := shared_pool().writer.pool, ElasticPool):
        ours.open_one()


def _pool_of_the_app() -> QueuePool | None:
    """Not an async one, whose connections only their event loop can close."""
    engine = current_host().engine
    is_sync = engine and not apps_engine(engine).dialect.is_async
    return engine.pool if engine and is_sync and isinstance(engine.pool, QueuePool) else None


def _idle_in(pool: QueuePool) -> list[Any]:
    queue: Any = pool._pool
    return [each for each in queue.queue.copy() if each.dbapi_connection]


def _close_idle(pool: QueuePool) -> None:
    """Not `dispose`, after which the pool miscounts those in use. A record connects anew when it is next taken."""
    queue: Any = pool._pool
    if queue.mutex.acquire(blocking=False):
        try:
            for record in _idle_in(pool):
                record.close()
        finally:
            queue.mutex.release()
