"""The runner for plain functions. It stops one by an exception in its thread."""

import threading
import time
from collections.abc import Callable, Iterable

import dramatiq

from taskflow.jobs.attempt import Attempt
from taskflow.jobs.middleware import KEPT_FROM_STARTING, message_for
from taskflow.worker.leaked_locks import recover_thread
from taskflow.worker.runners import OnFree, shut_down


class ThreadRunner(dramatiq.Consumer):
    """Dramatiq's threads. To Dramatiq it is a consumer that never has a message, since those are handed in."""

    def __init__(self, deliver: Callable[[dramatiq.MessageProxy], None]) -> None:
        self._deliver = deliver
        self._on_free: dict[Attempt, OnFree] = {}
        self._ready = threading.Event()

    def is_ready(self) -> bool:
        return self._ready.is_set()

    def start(self, attempt: Attempt, on_free: OnFree) -> None:
        self._on_free[attempt] = on_free
        self._deliver(message_for(attempt))

    def __next__(self) -> None:
        self._ready.set()
        time.sleep(0.25)

    def ack(self, message: dramatiq.MessageProxy) -> None:
        """Dramatiq calls this in the job's thread, once the job and all middleware have returned."""
        attempt: Attempt = message.args[0]
        if attempt.was_thrown_into:
            recover_thread()
        if attempt.outcome is None:
            attempt.end(KEPT_FROM_STARTING)
        self._on_free.pop(attempt)(attempt)

    nack = ack

    def requeue(self, messages: Iterable[dramatiq.MessageProxy]) -> None:
        for message in messages:
            shut_down(message.args[0])
            self.ack(message)
