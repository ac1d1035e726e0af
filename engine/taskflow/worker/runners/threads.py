"""The runner for plain functions. It stops one by an exception in its thread."""

import threading
import time
from collections.abc import Callable, Iterable
from contextvars import copy_context

import dramatiq

from taskflow.hosting.logs.background import BackgroundLog
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.contexts import fresh_context
from taskflow.jobs.middleware import message_for, process
from taskflow.worker.leaked_locks import recover_thread
from taskflow.worker.runners import BROKEN, OnFree, shut_down

log = BackgroundLog(__name__)


class ThreadRunner(dramatiq.Consumer):
    """Dramatiq's threads. To Dramatiq it is a consumer that never has a message, since those are handed in.

    A message only wakes a thread. That goes on from run to run, since waking another costs as much as a short job.
    """

    def __init__(self, deliver: Callable[[dramatiq.MessageProxy], None]) -> None:
        self._deliver = deliver
        self._on_free: dict[Attempt, OnFree] = {}
        #: For each thread that has just ended a run, its next one.
        self._next: dict[int, Attempt | None] = {}
        self._ready = threading.Event()

    def is_ready(self) -> bool:
        return self._ready.is_set()

    def start(self, attempt: Attempt, on_free: OnFree) -> None:
        self._on_free[attempt] = on_free
        if self._next.get(thread := threading.get_ident(), attempt) is None:
            self._next[thread] = attempt
        else:
            self._deliver(message_for(attempt))

    def work(self, message: dramatiq.MessageProxy) -> None:
        """What one of Dramatiq's threads does with a message. Each attempt gets a copy of the thread's context."""
        attempt: Attempt | None = message.args[0]
        thread, own = threading.get_ident(), copy_context()
        while attempt:
            try:
                try:
                    fresh_context(own).run(process, attempt)
                except KeyboardInterrupt:
                    pass  # the job's own, which has failed its attempt
                finally:
                    self._next[thread] = None
                    self.free(attempt)
            except BaseException as error:
                log.error("The engine failed beside a run.", exc_info=error)
            attempt = self._next.pop(thread, None)

    def free(self, attempt: Attempt) -> None:
        """In the job's thread, once the job and all middleware have returned."""
        if attempt.was_thrown_into:
            recover_thread()
        if attempt.outcome is None:
            attempt.end(BROKEN)
        self._on_free.pop(attempt)(attempt)

    def __next__(self) -> None:
        self._ready.set()
        time.sleep(0.25)

    def requeue(self, messages: Iterable[dramatiq.MessageProxy]) -> None:
        for message in messages:
            shut_down(message.args[0])
            self.free(message.args[0])
