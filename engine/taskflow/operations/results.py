"""Waiting for a run's result."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from numbers import Integral
from typing import Any

from taskflow.base import options
from taskflow.base.errors import NotFound, RunFailed
from taskflow.base.options import Duration
from taskflow.database import cause_of, in_a_transaction
from taskflow.database.host_work import open_sessions
from taskflow.database.joining import is_joined
from taskflow.database.schema import MAX_ID
from taskflow.hosting import current_host, settings
from taskflow.jobs.definition import known_jobs
from taskflow.jobs.results import result_in
from taskflow.ledger.announcing import announce_now
from taskflow.ledger.waking import WAIT_IS_OVER, wake
from taskflow.operations.result_polling import MAX_REST_SECONDS, Poller, Waiter, look_for, poller
from taskflow.schedule.loading import load

#: How long the database gets for the last look, which with a timeout of 0 is also the first, and has to connect.
GRACE_SECONDS = 2


def result_of(run_id: int, *, timeout: Duration = 30, typed: bool = True) -> Any:
    """What the run returned: as its annotation says or, unless `typed`, in JSON's form.

    Raises `RunFailed` if it ended without a result, and `TimeoutError` if it has not ended in time.
    """
    (answered := threading.Lock()).acquire()
    waiter = _waiter(run_id, timeout, answered.release)
    if shared := _poller_for("result_of"):
        with shared.serving(waiter):
            # In short waits, since a job's interruption reaches its thread only between two.
            while not waiter.is_answered and (left := _seconds_left(waiter)):
                answered.acquire(timeout=min(left, MAX_REST_SECONDS))
    else:
        while (rest := _look_alone(waiter)) is not None:
            time.sleep(rest)
    return _result(waiter, typed)


async def aresult_of(run_id: int, *, timeout: Duration = 30, typed: bool = True) -> Any:
    """As `result_of`, for async code. However many wait at once, they share one connection."""
    loop, answered = asyncio.get_running_loop(), asyncio.Event()
    in_a_thread = partial(current_host().in_a_thread, of="results")

    def tell() -> None:
        with suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(answered.set)

    waiter = _waiter(run_id, timeout, tell)
    if shared := await in_a_thread(partial(_poller_for, "aresult_of")):
        with shared.serving(waiter), suppress(TimeoutError):
            # It may have spent its time on the way here, and is still due one look.
            async with asyncio.timeout(max(_seconds_left(waiter), GRACE_SECONDS)):
                await answered.wait()
    else:
        while (rest := await in_a_thread(partial(_look_alone, waiter))) is not None:
            await asyncio.sleep(rest)
    return await in_a_thread(partial(_result, waiter, typed))


def _waiter(run_id: int, timeout: Duration, on_answer: Callable[[], object]) -> Waiter:
    """An id that the database would refuse must not get into the statement that others share."""
    if not isinstance(run_id, Integral):
        raise TypeError(f"A run's id is the number that `dispatch` returns, not a {type(run_id).__name__}.")
    if not 0 < run_id <= MAX_ID:
        raise _not_found(run_id)
    return Waiter(int(run_id), options.seconds("timeout", timeout), on_answer)


def _poller_for(function: str) -> Poller | None:
    """None if the caller has to look: the `sync` driver has no worker, and a test's runs may never be committed."""
    if in_a_transaction():
        raise RuntimeError(f"{function}() cannot wait inside a transaction, whose runs start only when it commits.")
    current_host().check_caller()
    return None if settings().queue_connection == "sync" or current_host().under_test else poller()


def _look_alone(waiter: Waiter) -> float | None:
    """How long to rest before the next look, if it needs one."""
    if settings().queue_connection == "sync":  # there is no worker to see that a wait is over
        announce_now(wake(WAIT_IS_OVER))
    look_for([waiter])
    return None if waiter.is_answered else max(waiter.look_at - time.monotonic(), 0)


def _seconds_left(waiter: Waiter) -> float:
    return max(waiter.until + GRACE_SECONDS - time.monotonic(), 0)


def _result(waiter: Waiter, typed: bool) -> Any:
    run_id = waiter.run_id
    if not waiter.is_answered:
        why = cause_of(waiter.outage) if waiter.outage else "the database does not answer"
        raise TimeoutError(f"It is not known after {waiter.patience:g} s whether run {run_id} has ended: {why}")
    if (answer := waiter.answer) is None:
        if any(map(is_joined, open_sessions())):
            raise RuntimeError(f"Run {run_id} starts only when the app's session commits. Commit it first.")
        raise _not_found(run_id)
    if isinstance(answer, Exception):
        raise answer
    if typed and answer.job not in known_jobs():
        load()
    if isinstance(result := result_in(answer, typed=typed), RunFailed):
        raise result
    return result


def _not_found(run_id: int) -> NotFound:
    return NotFound(f"There is no run {run_id}. It may have been pruned or forgotten.")
