"""Logging for the upkeep, which must not wait for a lock that a job holds, or for a full pipe."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

from taskflow.base.deadlines import awake_seconds
from taskflow.hosting.logs import written_together

#: Beyond this many lines that wait, new ones are dropped.
MAX_WAITING = 100_000
FLUSH_SECONDS = 1
BATCH = 200
#: Waking for each line of a busy worker would cost more than writing it.
GATHER_SECONDS = 0.05
#: A line to write, or an event to set once all before it are written.
_Entry = Callable[[], None] | threading.Event


class BackgroundLog(logging.LoggerAdapter[logging.Logger]):
    """A logger whose lines another thread writes. Give `exc_info` the exception itself."""

    def __init__(self, name: str) -> None:
        super().__init__(logging.getLogger(name))

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        _writer().submit(partial(self._write, level, msg, args, **kwargs))

    def _write(
        self,
        level: int,
        msg: object,
        args: tuple[object, ...],
        exc_info: BaseException | None = None,
        extra: Any = None,
    ) -> None:
        """As `Logger.log`, without its search of the stack for a caller, who is in another thread."""
        if (logger := self.logger).isEnabledFor(level):
            raised = (type(exc_info), exc_info, exc_info.__traceback__) if exc_info is not None else None
            logger.handle(logger.makeRecord(logger.name, level, __file__, 0, msg, args, raised, extra=extra))


class _Writer:
    def __init__(self) -> None:
        self.writing_since: float | None = None
        self._waiting: SimpleQueue[_Entry] = SimpleQueue()
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def submit(self, write: _Entry) -> None:
        if self._waiting.qsize() < MAX_WAITING:
            self._waiting.put(write)

    def _run(self) -> None:
        while True:
            self._write_waiting()
            if self._waiting.empty():
                time.sleep(GATHER_SECONDS)

    def _write_waiting(self) -> None:
        batch = [self._waiting.get()]
        batch += [self._waiting.get() for _ in range(min(self._waiting.qsize(), BATCH))]
        # An error comes from someone's handler or filter, or from the stream, and there is nowhere to report it.
        with suppress(Exception), written_together():
            for write in (each for each in batch if callable(each)):
                self.writing_since = awake_seconds()
                with suppress(Exception):
                    write()
        self.writing_since = None
        for flushed in (each for each in batch if isinstance(each, threading.Event)):
            flushed.set()


_writer = cache(_Writer)
os.register_at_fork(after_in_child=_writer.cache_clear)


def log_blocked_for() -> float:
    """For how many seconds the present line has failed to be written."""
    since = _writer().writing_since
    return 0 if since is None else awake_seconds() - since


@atexit.register
def flush_log() -> None:
    if _writer.cache_info().currsize:
        written = threading.Event()
        _writer().submit(written)
        written.wait(FLUSH_SECONDS)
