"""Starting a keeper, and talking to it."""

import json
import mmap
import os
import time
from contextlib import suppress
from typing import Any

from taskflow.base.descriptors import readable
from taskflow.worker.keeper.launching import Launch, spawn
from taskflow.worker.keeper.unstarted import Unstarted
from taskflow.worker.keeper.verdict import Verdict
from taskflow.worker.signals import blocked_signals

RESTART_SECONDS = 1
_CLAIMS_IN_A_LINE = 100
#: The news that a later keeper must know too, each with room for its line.
_LASTING = {"orders": 1 << 16, "login": 1 << 16, "overdue_at": 64}


class Keeper:
    """A forked child can talk to its parent's keeper too."""

    def __init__(self, launch: Launch = spawn) -> None:
        self._launch = launch
        self._its_input, self._messages = os.pipe()
        self._answers, self._its_output = os.pipe()
        self._requests, self._its_requests = os.pipe()
        for descriptor in (self._messages, self._requests, self._its_requests):
            os.set_blocking(descriptor, False)
        # Shared with that child, which cannot repeat itself while a job holds its GIL.
        self._last_told = {name: mmap.mmap(-1, size) for name, size in _LASTING.items()}
        self.unstarted = Unstarted()
        self._start()

    def tell(self, **news: Any) -> None:
        """Never waits. A pipe keeps a short line whole, whoever else writes to it."""
        line = json.dumps(news).encode() + b"\n"
        for name in news.keys() & self._last_told.keys():
            self._last_told[name][: len(line)] = line
        self._send(line)

    def is_connected(self, wait: float = 0) -> bool:
        return bool(readable([self._answers], wait))

    def verdict(self) -> Verdict | None:
        """Once its process is gone: why it has killed that, if it has."""
        _, *lines = os.read(self._answers, 1 << 16).split(b"\n") if self.is_connected() else [b""]
        return Verdict(*json.loads(lines[0])) if lines else None

    def want_login(self) -> None:
        """As the keeper does before each new connection."""
        with suppress(BlockingIOError):
            os.write(self._its_requests, b"?")

    def wait_until_login_is_wanted(self, seconds: float) -> None:
        if readable([self._requests], seconds):
            with suppress(BlockingIOError):
                os.read(self._requests, 1 << 16)

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def tend(self) -> None:
        """Start it again if something has killed it, and tell it of runs that its process holds in vain."""
        if self._process.poll() and time.monotonic() - self._started_at > RESTART_SECONDS:
            self._start()
            for told in self._last_told.values():
                self._send(b"\n" + told[: told.find(b"\n", 0) + 1])
        stale = self.unstarted.stale()
        for start in range(0, len(stale), _CLAIMS_IN_A_LINE):
            self.tell(unstarted=stale[start : start + _CLAIMS_IN_A_LINE])

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self.forget()

    def forget(self) -> None:
        """Close this process's ends of the pipes."""
        its_ends = (self._its_input, self._its_output, self._its_requests)
        for descriptor in (self._messages, self._answers, self._requests, *its_ends):
            os.close(descriptor)

    def _send(self, line: bytes) -> None:
        with suppress(BlockingIOError):
            os.write(self._messages, line)

    def _start(self) -> None:
        # It inherits the mask, so that a signal to the whole group leaves it to see the others out.
        with blocked_signals():
            self._process = self._launch(self._its_input, self._its_output, self._its_requests)
        self._started_at = time.monotonic()
