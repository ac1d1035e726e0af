"""Ending the attempts that have outlasted their timeouts, from a thread that touches neither database nor log."""

import threading
import time
from collections.abc import Callable

from taskflow.jobs.attempt import Attempt
from taskflow.ledger.leases import Lease
from taskflow.worker.connections import excuse_waits

TICK_SECONDS = 0.1
STOP_SECONDS = 2


class Timekeeper:
    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self._attempts: set[Attempt] = set()
        self._stopped = threading.Event()

    @property
    def attempts(self) -> set[Attempt]:
        """Those that occupy a place, even if they are over."""
        return self._attempts.copy()

    def add(self, *attempts: Attempt) -> None:
        self._attempts.update(attempts)

    def remove(self, attempt: Attempt) -> None:
        self._attempts.discard(attempt)

    def start(self, on_tick: Callable[[], None] = lambda: None) -> None:
        self._ticker = threading.Thread(target=self._tick_on, args=(on_tick,), name="monitor", daemon=True)
        self._ticker.start()

    def stop(self) -> None:
        self._stopped.set()
        self._ticker.join(STOP_SECONDS)

    def tick(self) -> None:
        now = time.monotonic()
        excuse_waits(now)
        for attempt in self.attempts:
            if now > attempt.overdue_at or attempt.workflow:
                attempt.end_if_overdue(now)

    def _tick_on(self, on_tick: Callable[[], None]) -> None:
        while not self._stopped.wait(TICK_SECONDS):
            self.tick()
            on_tick()
