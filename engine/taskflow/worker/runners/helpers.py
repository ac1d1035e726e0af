"""The threads that take turns at what async runs do outside their tasks."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from queue import Empty, SimpleQueue

from taskflow.hosting.logs.background import BackgroundLog
from taskflow.jobs.broker import broker

log = BackgroundLog(__name__)
#: If no turn has been taken for this long while some wait, all the helpers are in code that blocks.
BLOCKED_SECONDS = 0.5
#: One that was added for that ends when it has been idle for this long.
IDLE_SECONDS = 10
#: It is given the context of its thread.
Turn = Callable[[Context], None]


class Helpers:
    """One is called at a time, and takes all the turns that it can. It first calls the next, in case one blocks.

    To wake a thread for each turn would cost more than most turns do.
    """

    def __init__(self, usual: int, most: int) -> None:
        self._usual, self._most = usual, most
        self._turns: deque[Turn] = deque()
        #: False tells a helper to end.
        self._calls: SimpleQueue[bool] = SimpleQueue()
        self._is_one_coming = False
        self._threads: set[threading.Thread] = set()
        self._adding = threading.Lock()
        self._moved_at = 0.0

    def submit(self, turn: Turn) -> None:
        self._turns.append(turn)
        self._call_one()
        if not self._threads:
            self._grow_to(self._usual)

    def tend(self) -> None:
        if not self._turns:
            self._moved_at = time.monotonic()
        elif time.monotonic() - self._moved_at > BLOCKED_SECONDS:
            self._grow_to(min(len(self._threads) + self._usual, self._most))

    def close(self) -> None:
        for _ in (threads := self._threads.copy()):
            self._calls.put(False)
        give_up = time.monotonic() + BLOCKED_SECONDS
        for each in threads:
            each.join(max(give_up - time.monotonic(), 0))

    def _call_one(self) -> None:
        if self._turns and not self._is_one_coming:
            self._is_one_coming = True
            self._calls.put(True)

    def _grow_to(self, number: int) -> None:
        with self._adding, suppress(RuntimeError):  # the system has no more threads, until the next try
            while len(self._threads) < number:
                patience = IDLE_SECONDS if len(self._threads) >= self._usual else None
                (
                    thread := threading.Thread(target=self._help, args=(patience,), name="async runs", daemon=True)
                ).start()
                self._threads.add(thread)

    def _help(self, patience: float | None) -> None:
        own, thread = Context(), threading.current_thread()
        own.run(broker.emit_after, "worker_thread_boot", thread)
        with suppress(Empty):
            while self._calls.get(timeout=patience):
                self._is_one_coming = False
                with suppress(IndexError):  # none is left
                    while True:
                        self._take(self._turns.popleft(), own)
        self._threads.discard(thread)
        own.run(broker.emit_before, "worker_thread_shutdown", thread)

    def _take(self, turn: Turn, own: Context) -> None:
        self._call_one()
        self._moved_at = time.monotonic()
        try:
            turn(own)
        except BaseException as error:
            log.error("The engine failed beside an async run.", exc_info=error)
