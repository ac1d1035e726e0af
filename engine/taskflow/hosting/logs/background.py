"""Logging for the upkeep, which must not wait for a lock that a job holds, or for a full pipe."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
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
_Extra = Mapping[str, object] | None
_Line = tuple[logging.Logger, int, object, tuple[object, ...], BaseException | None, _Extra]
#: A line to write, or an event to set once all before it are written.
_Entry = _Line | threading.Event


class BackgroundLog(logging.LoggerAdapter[logging.Logger]):
    """A logger whose lines another thread writes. Give `exc_info` the exception itself."""

    def __init__(self, name: str) -> None:
        super().__init__(logging.getLogger(name))

    def log(  # type: ignore[override]
        self, level: int, msg: object, *args: object, exc_info: BaseException | None = None, extra: _Extra = None
    ) -> None:
        _writer().submit((self.logger, level, msg, args, exc_info, extra))


class _Records:
    """Makes those of a batch of lines, as `Logger.log` would without its search of the stack for a caller.

    To make one takes longer than to write it, so the lines of one logger and level are copies of a blank one.
    """

    def __init__(self) -> None:
        self._blanks: dict[tuple[logging.Logger, int], dict[str, Any]] = {}
        self._may_copy = logging.getLogRecordFactory() is logging.LogRecord  # an app's own may make each one differ

    def of(self, line: _Line) -> logging.LogRecord:
        logger, level, msg, args, error, extra = line
        if error is not None or not self._may_copy:
            raised = (type(error), error, error.__traceback__) if error is not None else None
            return logger.makeRecord(logger.name, level, __file__, 0, msg, args, raised, extra=extra)
        if (blank := self._blanks.get((logger, level))) is None:
            blank = self._blanks[logger, level] = vars(logger.makeRecord(logger.name, level, __file__, 0, "", (), None))
        record = object.__new__(logging.LogRecord)
        record.__dict__ = fields = blank.copy()  # which keeps the keys' places, and so takes half the time of a merge
        fields["msg"], fields["args"] = msg, args
        fields.update(extra or ())
        return record


class _Writer:
    def __init__(self) -> None:
        self.writing_since: float | None = None
        self._waiting: SimpleQueue[_Entry] = SimpleQueue()
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def submit(self, entry: _Entry) -> None:
        if self._waiting.qsize() < MAX_WAITING:
            self._waiting.put(entry)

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
            self._write([each for each in batch if isinstance(each, tuple)])
        self.writing_since = None
        for flushed in (each for each in batch if isinstance(each, threading.Event)):
            flushed.set()

    def _write(self, lines: list[_Line]) -> None:
        records = _Records()
        for line in lines:
            self.writing_since = awake_seconds()
            try:
                if (logger := line[0]).isEnabledFor(line[1]):
                    logger.handle(records.of(line))
            except Exception:
                pass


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
