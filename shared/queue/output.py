"""What a job prints: kept for its own attempt, whichever other threads print meanwhile."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TextIO

HEAD = 16_000
TAIL = 48_000


class Output:
    """Keeps the start and the end of a long output, since those say the most."""

    def __init__(self, *, echo: bool = False) -> None:
        self.echo = echo
        self._lock = threading.RLock()
        self._text = ""
        self._cut = 0

    def write(self, text: str) -> None:
        with self._lock:
            self._text += text
            if len(self._text) > HEAD + 2 * TAIL:
                self._trim()

    def text(self) -> str:
        with self._lock:
            self._trim()
            if not self._cut:
                return self._text
            return f"{self._text[:HEAD]}\n[{self._cut:,} characters cut]\n{self._text[HEAD:]}"

    def _trim(self) -> None:
        if (excess := len(self._text) - HEAD - TAIL) > 0:
            self._text = self._text[:HEAD] + self._text[-TAIL:]
            self._cut += excess


_current: ContextVar[Output | None] = ContextVar("output", default=None)


class _Router:
    """Stands in for sys.stdout or sys.stderr, which all threads share."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            # Click probes for a binary stream by writing bytes.
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        output = _current.get()
        if output is not None:
            output.write(text)
        if output is None or output.echo:
            self._stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def isatty(self) -> bool:
        # Colour codes have no place in a stored output.
        return _current.get() is None and self._stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def captured(output: Output) -> Iterator[None]:
    if not isinstance(sys.stdout, _Router):
        sys.stdout = _Router(sys.stdout)
    if not isinstance(sys.stderr, _Router):
        sys.stderr = _Router(sys.stderr)
    token = _current.set(output)
    try:
        yield
    finally:
        _current.reset(token)
