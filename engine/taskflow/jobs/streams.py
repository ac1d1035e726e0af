"""The standard streams and the log, which all threads share, as each job sees them: leading to its own output."""

import io
import logging
import os
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from taskflow.base.context_vars import Bound
from taskflow.hosting.logs import RunFormatter
from taskflow.jobs.output import Output

_current: ContextVar[Output | None] = ContextVar("output")
#: In a job's forked child, every thread is that job's.
_inherited: Output | None = None


def _output() -> Output | None:
    return _current.get(_inherited)


class _Shared(AbstractContextManager["_Shared"]):
    """What a stream's two faces have in common."""

    def __init__(self, stream: Any) -> None:
        self.real_stream = stream

    def writelines(self, lines: Iterable[Any]) -> None:
        for line in lines:
            self.write(line)

    def fileno(self) -> int:
        output = _output()
        return int(self.real_stream.fileno()) if output is None else output.fileno()

    def isatty(self) -> bool:
        # Colour codes have no place in a stored output.
        return _output() is None and bool(self.real_stream.isatty())

    def close(self) -> None:
        """A job, or a wrapper that it has made, calls this, and the stream is not that job's."""

    def __exit__(self, *_: object) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real_stream, name)


class _Text(_Shared):
    """Stands in for sys.stdout or sys.stderr."""

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            # Click probes for a binary stream by writing bytes.
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        output = _output()
        if output is not None:
            output.write(text)
        if output is None or output.echo:
            self.real_stream.write(text)
        return len(text)

    @property
    def buffer(self) -> "_Bytes":
        return _Bytes(getattr(self.real_stream, "buffer", None) or io.BytesIO())

    def detach(self) -> "_Bytes":
        return self.buffer


class _Bytes(_Shared):
    def write(self, data: bytes) -> int:
        data = bytes(memoryview(data))
        output = _output()
        if output is not None:
            output.write_bytes(data)
        if output is None or output.echo:
            self.real_stream.write(data)
        return len(data)


class _Switch:
    """What the interpreter itself finds as sys.stdout or sys.stderr, as when it prints."""

    def __init__(self, name: str, stream: Any) -> None:
        self._name, self._stream, self._stand_in = name, stream, _Text(stream)

    def chosen(self) -> Any:
        output = _output()
        return self._stream if output is None else output.streams.get(self._name, self._stand_in)

    def __getattr__(self, name: str) -> Any:
        chosen = self.chosen()
        return getattr(io.StringIO() if chosen is None else chosen, name)


# print() does not hold the stream that it is writing to, so another thread must not free that.
_replaced: deque[object] = deque(maxlen=32)


class _Stream:
    """sys.stdout or sys.stderr. What a job assigns holds for that job, and what others assign holds for no job."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, _module: object, _owner: type) -> Any:
        found = vars(sys)[self._name]
        return found.chosen() if isinstance(found, _Switch) else found

    def __set__(self, _module: object, stream: Any) -> None:
        restored = isinstance(stream, _Switch)  # by mock.patch, which reads the module's dictionary
        if (output := _output()) is None:
            _replaced.append(vars(sys)[self._name])
            vars(sys)[self._name] = stream if restored else _Switch(self._name, stream)
        elif restored:
            output.streams.pop(self._name, None)
        else:
            output.streams[self._name] = stream


class _Sys(ModuleType):
    stdout = _Stream()
    stderr = _Stream()


class _LogToOutput(logging.Handler):
    def handle(self, record: logging.LogRecord) -> Any:
        """It takes no lock, since each output has its own."""
        if output := _output():
            try:
                output.write(f"{self.format(record)}\n", was_printed=False)
            except Exception:
                self.handleError(record)
        # Being there must not silence the warnings of a program that has set up no log.
        if logging.root.handlers == [self] and logging.lastResort and record.levelno >= logging.lastResort.level:
            with Bound(_current, None):
                logging.lastResort.handle(record)


_LOG_TO_OUTPUT = _LogToOutput()
_LOG_TO_OUTPUT.setFormatter(RunFormatter())


class _Captured:
    def __init__(self, output: Output) -> None:
        self._output = output

    def __enter__(self) -> None:
        self._token = _current.set(self._output)

    def __exit__(self, *raised: object) -> None:
        try:
            self._output.__exit__(*raised)
        finally:
            _current.reset(self._token)


def captured(output: Output) -> AbstractContextManager[None]:
    if not isinstance(vars(sys)["stderr"], _Switch):
        with Bound(_current, None):
            sys.__class__ = _Sys
            sys.stdout, sys.stderr = sys.stdout, sys.stderr
    if _LOG_TO_OUTPUT not in logging.root.handlers:
        logging.root.addHandler(_LOG_TO_OUTPUT)
    return _Captured(output)


def _open_the_pipe() -> None:
    if output := _output():
        output.pipe()


def _print_into_the_pipe() -> None:
    global _inherited
    if output := _output():
        _inherited = output.for_a_child()
        _current.set(_inherited)


os.register_at_fork(before=_open_the_pipe, after_in_child=_print_into_the_pipe)
