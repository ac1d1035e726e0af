"""A worker's Run stage: where attempts execute."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import Protocol

import dramatiq

from taskflow.jobs.attempt import Attempt
from taskflow.jobs.middleware import KEPT_FROM_STARTING, message_for
from taskflow.ledger.claims import cut_short, not_started
from taskflow.worker.leaked_locks import release_all_locks


class Runner(Protocol):
    """It executes an attempt with `jobs/executor.py`. Whoever calls `Attempt.end` first stops it, with its outcome."""

    def is_ready(self) -> bool: ...

    def start(self, attempt: Attempt, on_free: Callable[[Attempt], None]) -> None:
        """It must not wait. It calls `on_free` once the attempt has an outcome, and nothing of it runs any more."""


class ThreadRunner(dramatiq.Consumer):
    """Dramatiq's threads. To Dramatiq it is a consumer that never has a message, since those are handed in."""

    def __init__(self, deliver: Callable[[dramatiq.MessageProxy], None]) -> None:
        self._deliver = deliver
        self._on_free: dict[Attempt, Callable[[Attempt], None]] = {}
        self._ready = threading.Event()

    def is_ready(self) -> bool:
        return self._ready.is_set()

    def start(self, attempt: Attempt, on_free: Callable[[Attempt], None]) -> None:
        self._on_free[attempt] = on_free
        self._deliver(message_for(attempt))

    def __next__(self) -> None:
        self._ready.set()
        time.sleep(0.25)

    def ack(self, message: dramatiq.MessageProxy) -> None:
        """Dramatiq calls this in the job's thread, once the job and all middleware have returned."""
        attempt: Attempt = message.args[0]
        if attempt.interrupted:
            release_all_locks()
        if attempt.outcome is None:
            attempt.end(KEPT_FROM_STARTING)
        self._on_free.pop(attempt)(attempt)

    nack = ack

    def requeue(self, messages: Iterable[dramatiq.MessageProxy]) -> None:
        for message in messages:
            shut_down(message.args[0])
            self.ack(message)


def shut_down(attempt: Attempt) -> None:
    outcome = cut_short(attempt.claim, "The worker shut down before the job had finished.")
    attempt.end(outcome, if_unstarted=not_started("its worker shut down"))
