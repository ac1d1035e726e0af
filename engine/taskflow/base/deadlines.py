"""Deadlines on a clock that runs only while this interpreter's threads can.

A thread that waits for the GIL, or whose process is frozen, is not stuck. The wall clock would say that it is.
"""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

TICK_SECONDS = 0.25


class _Watchdog:
    """It takes no lock, so no interrupted thread can stop it."""

    def __init__(self) -> None:
        self.now = 0.0
        self.due: dict[Deadline, float] = {}
        threading.Thread(target=self._run, name="deadlines", daemon=True).start()

    def _run(self) -> None:
        while True:
            began = time.monotonic()
            time.sleep(TICK_SECONDS)
            # The later it wakes, the less the other threads have been able to do.
            self.now += TICK_SECONDS * TICK_SECONDS / max(time.monotonic() - began, TICK_SECONDS)
            for deadline, due in self.due.copy().items():
                if self.now > due and self.due.pop(deadline, None) is not None:
                    deadline.expire()


_watchdog = cache(_Watchdog)
os.register_at_fork(after_in_child=_watchdog.cache_clear)


def awake_seconds() -> float:
    return _watchdog().now


class Deadline:
    """Cuts a connection that has gone silent, which makes the call that waits on it fail.

    TCP's own timeouts cannot: a proxy keeps the socket alive when the server behind it is gone.
    """

    def __init__(self, fileno: Callable[[], int], seconds: float) -> None:
        self.seconds = seconds
        self.expired = False
        self._fileno = fileno
        self._watchdog = _watchdog()

    def start(self) -> None:
        """Starting it again gives it all its time again."""
        self._watchdog.due[self] = self._watchdog.now + self.seconds

    def stop(self) -> None:
        self._watchdog.due.pop(self, None)

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: Any) -> None:
        self.stop()

    def expire(self) -> None:
        self.expired = True
        # Each driver has an error of its own for a connection that is closed already.
        with suppress(Exception), socket.socket(fileno=os.dup(self._fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)
