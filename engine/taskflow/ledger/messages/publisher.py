"""Publishing from a thread of its own, so that a slow or absent Redis never holds up a caller."""

import atexit
import os
import threading
import time
from functools import cache

from taskflow.database.service_loop import FailureLog
from taskflow.ledger.messages.redis_queues import AT_A_GATE, MAX_MESSAGES, Message, redis_queues

EXIT_WAIT_SECONDS = 0.5
#: The first message leaves at once, and those that follow it within this time leave together.
GATHER_SECONDS = 0.004


class Publisher:
    """Whatever this fails to publish, a worker's sweep finds in the ledger."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._messages: list[Message] = []
        self._notify: set[str] = set()
        self._sending = False
        self._failures = FailureLog("publish to Redis")
        threading.Thread(target=self._run, name="publisher", daemon=True).start()

    def submit(self, messages: list[Message], *, awaits_limit: bool) -> None:
        with self._changed:
            self._messages += messages[: MAX_MESSAGES - len(self._messages)]
            self._notify |= {message.queue for message in messages} | ({AT_A_GATE} if awaits_limit else set())
            self._changed.notify_all()

    def flush(self, timeout: float = EXIT_WAIT_SECONDS) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._notify and not self._sending, timeout)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._sending = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._notify)
                messages, notify = self._messages, self._notify
                self._messages, self._notify, self._sending = [], set(), True
            self._send(messages, notify)
            time.sleep(GATHER_SECONDS)

    def _send(self, messages: list[Message], notify: set[str]) -> None:
        try:
            redis_queues().publish(messages, notify=notify)
        except Exception as error:
            self._failures.failed(error)
        else:
            self._failures.succeeded()


@cache
def publisher() -> Publisher:
    return Publisher()


@atexit.register
def flush_publisher() -> None:
    """Give the last messages a moment to leave. A forked child must call this itself before it exits."""
    if publisher.cache_info().currsize:
        publisher().flush()


os.register_at_fork(after_in_child=publisher.cache_clear)
