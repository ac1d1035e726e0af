"""The working folder, which all of a process's threads share."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

from taskflow.hosting.logs.background import BackgroundLog
from taskflow.jobs.attempt import Attempt, running_attempt

log = BackgroundLog(__name__)
#: How often at most it asks the system all the same, for a change that C code has made.
LOOK_SECONDS = 0.01
_EVEN_IF_UNREADABLE = getattr(os, "O_PATH", os.O_RDONLY)


class Folder:
    """It hears of each change in Python. Asking the system before every job would hand the GIL to another thread."""

    def __init__(self) -> None:
        """Before the app is loaded, which may import `chdir` by name."""
        self._go = os.fchdir
        os.chdir, os.fchdir = self._noting(os.chdir), self._noting(os.fchdir)
        self._pid: int | None = None
        self._lock = threading.RLock()
        self._has_moved, self._look_at = False, math.inf
        self._movers: set[Attempt] = set()
        self._warned_of: set[str] = set()

    def settle(self, attempts: Callable[[], Iterable[Attempt]]) -> None:
        """Where the process is now is the worker's folder."""
        self._home, self._attempts, self._pid = os.open(".", _EVEN_IF_UNREADABLE), attempts, os.getpid()
        self._look_at = 0

    def is_away(self) -> bool:
        """Whether a job that is still running has left the worker's folder."""
        if not self._has_moved and (now := time.monotonic()) >= self._look_at:
            self._look_at = now + LOOK_SECONDS
            with self._lock:
                if not self._has_moved and not self._is_home():
                    self._has_moved, self._movers = True, set(self._attempts())
        if not self._has_moved:
            return False
        self.come_back()
        return self._has_moved and not self._is_home()

    def come_back(self) -> None:
        """Once the jobs that have changed the folder are over."""
        if self._has_moved:
            with self._lock:
                self._movers = {each for each in self._movers if each.running}
                if not self._movers:
                    self._go(self._home)
                    self._has_moved = False

    def _is_home(self) -> bool:
        with suppress(PermissionError):
            return os.path.samestat(Path().stat(), os.fstat(self._home))
        return False

    def _noting(self, change: Callable[..., None]) -> Callable[..., None]:
        @wraps(change)
        def noted(*args: Any, **kwargs: Any) -> None:
            if self._pid != os.getpid():
                return change(*args, **kwargs)
            attempt = running_attempt()
            with self._lock:
                self._has_moved = True
                self._movers.update([attempt] if attempt else self._attempts())  # a job's own thread may be anyone's
                change(*args, **kwargs)
            if attempt and (job := attempt.claim.job) not in self._warned_of:
                self._warned_of.add(job)
                log.warning("The job %s changes the folder of the jobs beside it. Give it isolated=True.", job)
            return None

        noted.__module__ = os.__name__  # where pickle finds it
        return noted
