"""What a job prints: kept for its own attempt, whichever other threads print meanwhile."""

import codecs
import os
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, ClassVar

from taskflow.base.descriptors import readable
from taskflow.base.redaction import without

HEAD = 16_000
TAIL = 48_000
#: The most that a pipe holds.
PIPE_BYTES = 1 << 20
MAX_LENT = 8

#: Takes every byte that is printed.
Copy = Callable[[bytes], None]
_Decoder = codecs.getincrementaldecoder("utf-8")


class _Descriptor(int):
    """A duplicate that its taker may close. Otherwise it stays open for as long as anything holds this number.

    A file object does, as its name. So one that outlives the job cannot close, or write to, what gets the number next.
    """

    _latest: ClassVar[dict[int, int]] = {}

    def __init__(self, _number: int) -> None:
        self._file = os.fstat(self)
        self._latest[int(self)] = id(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)  # a copy owns nothing

    def __del__(self) -> None:
        with suppress(OSError):
            if self._latest[self] == id(self) and os.path.samestat(os.fstat(self), self._file):
                os.close(self)


class Output(AbstractContextManager["Output"]):
    """Keeps the start and the end of a long output, since those say the most."""

    #: It grows with each write.
    size = 0
    _text = ""
    _cut = 0
    _passwords: Collection[str] = ()
    _lent: Sequence[_Descriptor] = ()
    _decoder: codecs.IncrementalDecoder | None = None
    _copy: Copy | None = None
    _copying: ExitStack | None = None
    _pipe: tuple[int, int] | None = None

    def __init__(self, *, echo: bool = False) -> None:
        self.echo = echo
        #: What the job has put in place of sys.stdout and sys.stderr.
        self.streams: dict[str, Any] = {}
        self._lock = threading.RLock()

    def copy_to(self, copying: AbstractContextManager[Copy]) -> None:
        """Enter the block now, and leave it as the job ends. An error in leaving it is the job's."""
        self._copying = ExitStack()
        self._copy = self._copying.enter_context(copying)
        self._copying.callback(self._stop_copying)

    def mask(self, passwords: Collection[str]) -> None:
        """In the text that is kept, but not in a copy."""
        self._passwords = passwords

    def write(self, text: str, *, was_printed: bool = True) -> None:
        """What was not printed, as a line of the log, belongs in no copy."""
        with self._lock:
            self._drain()
            if self._copy and was_printed:
                self._copy(_encoded(text))
            self._keep(text)

    def write_bytes(self, data: bytes) -> None:
        with self._lock:
            self._drain()
            self._keep_bytes(data)

    def fileno(self) -> int:
        """A descriptor of the pipe that is the caller's own."""
        with self._lock:
            self._lent = [*self._lent, _Descriptor(os.dup(self.pipe()))][-MAX_LENT:]
            return self._lent[-1]

    def pipe(self) -> int:
        """A pipe into this output, for the job's children."""
        with self._lock:
            if self._pipe is None:
                self._pipe = os.pipe()
                os.set_blocking(self._pipe[0], False)
                threading.Thread(target=self._read_on, args=self._pipe[:1], name="output", daemon=True).start()
            return self._pipe[1]

    def for_a_child(self) -> "Output":
        """In a forked child, whose copy of this one nobody would read, and whose lock may be held for good."""
        assert self._pipe is not None
        return _ChildOutput(self._pipe, self)

    def __exit__(self, *raised: Any) -> None:
        """The job has returned or raised."""
        while self.streams:
            with suppress(Exception):  # it may be closed, or no stream at all
                self.streams.popitem()[1].flush()
        if self._pipe:
            with self._lock:
                self._drain()
                self._lent = ()
                os.close(self._pipe[1])
                self._pipe = None
        if self._copying:
            self._copying.__exit__(*raised)

    def text(self) -> str:
        if not (self._pipe or self.size):
            return ""
        with self._lock:
            self._drain()
            self._trim()
            if not self._cut:
                return self._text
            return f"{self._text[:HEAD]}\n[{self._cut:,} characters cut]\n{self._text[HEAD:]}"

    def _keep_bytes(self, data: bytes) -> None:
        if self._copy:
            self._copy(data)
        self._decoder = self._decoder or _Decoder(errors="replace")
        self._keep(self._decoder.decode(data))

    def _drain(self) -> None:
        """Take what children have written, so that it comes before what the job prints next."""
        if not self._pipe:
            return
        with suppress(BlockingIOError):
            if data := os.read(self._pipe[0], PIPE_BYTES):
                self._keep_bytes(data)
                if self.echo:
                    os.write(1, data)

    def _read_on(self, reader: int) -> None:
        """Until the last child has gone: one that outlives the job must not die of a closed pipe."""
        while readable([reader], None):
            with self._lock, suppress(BlockingIOError):
                if self._pipe and self._pipe[0] == reader:
                    self._drain()
                elif not os.read(reader, PIPE_BYTES):
                    break
        os.close(reader)

    def _stop_copying(self) -> None:
        with self._lock:
            self._copy = None

    def _keep(self, text: str) -> None:
        self._text += text
        self.size += len(text)
        if len(self._text) > HEAD + 2 * TAIL:
            self._trim()

    def _trim(self) -> None:
        if self._passwords:  # first, since the cut could leave half of one
            self._text = without(self._passwords, self._text)
        if (excess := len(self._text) - HEAD - TAIL) > 0:
            self._text = self._text[:HEAD] + self._text[-TAIL:]
            self._cut += excess


class MirroredOutput(Output):
    """For an attempt in a process of its own. The worker has each word at once, and so has the last before a crash."""

    def __init__(self, mirror: int, mask_there: Callable[[Collection[str]], object]) -> None:
        super().__init__()
        self._mirror, self._mask_there = mirror, mask_there

    def mask(self, passwords: Collection[str]) -> None:
        self._mask_there(passwords)
        super().mask(passwords)

    def _keep(self, text: str) -> None:
        super()._keep(text)
        _write_all(self._mirror, _encoded(text))


class _ChildOutput(Output):
    """Leads into the parent's pipe."""

    def __init__(self, pipe: tuple[int, int], parent: Output) -> None:
        super().__init__()
        self._pipe, self.streams, self._lent = pipe, parent.streams, parent._lent

    def write(self, text: str, *, was_printed: bool = True) -> None:
        self.write_bytes(_encoded(text))

    def write_bytes(self, data: bytes) -> None:
        _write_all(self.pipe(), data)


def is_exact(kept: str) -> bool:
    """Whether what `Output.text` gave is all that was printed: neither cut, nor made from bytes that are no text."""
    return len(kept) <= HEAD + TAIL and "\N{REPLACEMENT CHARACTER}" not in kept


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _encoded(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")  # as Python reads a file name that is not UTF-8
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace")
