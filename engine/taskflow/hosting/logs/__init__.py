"""Logs: text for a person, JSON when deployed, each line with the ids of its request and run."""

import json
import logging
import math
import select
import sys
from bisect import bisect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import lru_cache
from itertools import accumulate, filterfalse
from typing import Any, TextIO

from taskflow.base.context_vars import Bound
from taskflow.base.redaction import MASK, redact
from taskflow.hosting import settings

_context: ContextVar[dict[str, object]] = ContextVar("log_context", default={})  # noqa: B039 (it is never changed)
_OF_EVERY_RECORD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_SHORT = 120
_redact_once = lru_cache(maxsize=1000)(redact)


def log_context(**fields: object) -> AbstractContextManager[None]:
    """Add fields to every line logged inside the block. Runs dispatched there keep its `request_id`."""
    return Bound(_context, _context.get() | {name: each for name, each in fields.items() if each})


def current_request_id() -> str | None:
    request_id = _context.get().get("request_id")
    return None if request_id is None else str(request_id)


class Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        at = _instant(int(record.created * 1000))
        message = _redacted(record.getMessage())
        trace = redact(self.formatException(record.exc_info)) if record.exc_info else ""
        fields = _extras(record)
        fields.update(_context.get())
        for name, each in fields.items():
            if type(each) is not int:
                fields[name] = _field(each)
        if self.as_json:
            line = {"time": at, "level": record.levelname.lower(), "logger": record.name, "message": message}
            own = {f"extra_{name}" if name in line else name: each for name, each in fields.items()}
            return json.dumps(line | own | ({"traceback": trace} if trace else {}))
        tags = "".join([f" {name}={value}" for name, value in fields.items()])
        # Escaped, so that text from a user can neither forge a line nor drive the terminal.
        text = f"{at} {record.levelname:<7} {printable(message + tags)}"
        return f"{text}\n{trace}" if trace else text


class RunFormatter(logging.Formatter):
    """For a run's own output, which is encrypted and needs no ids."""

    def format(self, record: logging.LogRecord) -> str:
        extras = "".join(f" {name}={value}" for name, value in _extras(record).items())
        text = f"{record.levelname} {record.getMessage()}{extras}"
        return f"{text}\n{self.formatException(record.exc_info)}" if record.exc_info else text


@lru_cache(maxsize=1)
def _instant(milliseconds: int) -> str:
    return f"{datetime.fromtimestamp(milliseconds // 1000, UTC):%Y-%m-%dT%H:%M:%S}.{milliseconds % 1000:03}Z"


def _redacted(text: str) -> str:
    """A busy worker says the same few short things again and again."""
    return _redact_once(text) if len(text) <= _SHORT else redact(text)


def _extras(record: logging.LogRecord) -> dict[str, object]:
    """What was given as `extra`."""
    fields = vars(record)
    return {name: _masked(name, fields[name]) for name in filterfalse(_OF_EVERY_RECORD.__contains__, fields)}


def _masked(name: object, value: object) -> object:
    """Without whatever stands under a password's name, at any depth."""
    if _is_for_a_password(str(name)) and value is not None and not isinstance(value, bool):
        return MASK
    if type(value) in (int, str):
        return value
    if isinstance(value, Mapping):
        return {key: _masked(key, each) for key, each in value.items()}
    if type(value) in (list, tuple) and isinstance(value, list | tuple):
        return type(value)(_masked("", each) for each in value)
    return value


@lru_cache(maxsize=1000)
def _is_for_a_password(name: str) -> bool:
    return redact(f"{name}=x") != f"{name}=x"


def _field(value: object) -> object:
    if type(value) is str:
        return _redacted(value)
    if isinstance(value, list | tuple):
        return [_field(each) for each in value]
    if isinstance(value, dict):
        return {str(name): _field(each) for name, each in value.items()}
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))  # JSON has no NaN
    return value if value is None or is_number else redact(str(value))


def printable(text: str) -> str:
    """The text on one line, with its control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


class _Handler(logging.StreamHandler[TextIO]):
    """TaskFlow's own, as against those of the host."""

    def handle(self, record: logging.LogRecord) -> Any:
        if (gathered := _gathered.get()) is None:
            return super().handle(record)
        if passed := self.filter(record):  # from Python 3.12 on, that may give another record
            line = self.format(passed if isinstance(passed, logging.LogRecord) else record)
            gathered.setdefault(self, []).append(line + self.terminator)
        return passed

    def write_lines(self, lines: list[str]) -> None:
        """A pipe keeps a write whole only up to a size, and other processes write to it too."""
        ends = [0, *accumulate([len(line.encode(errors="backslashreplace")) for line in lines])]
        first = 0
        while first < len(lines):
            last = max(bisect(ends, ends[first] + select.PIPE_BUF) - 1, first + 1)
            self.stream.write("".join(lines[first:last]))
            self.flush()
            first = last


_gathered: ContextVar[dict[_Handler, list[str]] | None] = ContextVar("gathered_lines", default=None)


@contextmanager
def written_together() -> Iterator[None]:
    """Write what the block logs at its end. Each write lets go of the GIL, which busy jobs are slow to give back."""
    gathered: dict[_Handler, list[str]] = {}
    with Bound(_gathered, gathered):
        yield
    for handler, lines in gathered.items():
        with handler.lock or nullcontext():
            handler.write_lines(lines)


def configure_logging() -> None:
    """Send this process's logs to standard error, unless the host does that itself."""
    chosen, root = settings().log_format, logging.getLogger()
    root.handlers[:] = [each for each in root.handlers if not isinstance(each, _Handler)]
    enable_loggers()
    logging.getLogger("alembic").setLevel(logging.WARNING)
    if any(getattr(each, "stream", None) in (sys.stdout, sys.stderr) for each in root.handlers):
        return
    handler = _Handler(getattr(sys.stderr, "real_stream", sys.stderr))  # and not the stand-in that jobs print to
    as_json = chosen == "json" or (chosen == "auto" and settings().deployed and not sys.stderr.isatty())
    handler.setFormatter(Formatter(as_json=as_json))
    root.addHandler(handler)
    root.setLevel(settings().log_level.upper())


def enable_loggers() -> None:
    """`dictConfig` and `fileConfig` disable every logger that exists already. Levels still silence these."""
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if isinstance(logger, logging.Logger) and name.partition(".")[0] in ("taskflow", "dramatiq", "periodiq"):
            logger.disabled = False
