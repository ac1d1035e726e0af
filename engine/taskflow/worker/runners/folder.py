"""The working folder, which all of a process's threads share."""

import os
import threading
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from taskflow.hosting.logs.background import BackgroundLog
from taskflow.jobs.attempt import Attempt, running_attempt

log = BackgroundLog(__name__)
_EVEN_IF_UNREADABLE = getattr(os, "O_PATH", os.O_RDONLY)


class Folder:
    """It hears of each change, since asking the system before each job would hand the GIL to another thread."""

    def __init__(self) -> None:
        """Before the app is loaded, which may import `chdir` by name."""
        self._go = os.fchdir
        os.chdir, os.fchdir = self._noting(os.chdir), self._noting(os.fchdir)
        self._pid: int | None = None
        self._lock = threading.RLock()
        self._has_moved = False
        self._movers: set[Attempt] = set()
        self._warned_of: set[str] = set()

    def settle(self, attempts: Callable[[], Iterable[Attempt]]) -> None:
        """Where the process is now is the worker's folder."""
        self._home, self._attempts, self._pid = os.open(".", _EVEN_IF_UNREADABLE), attempts, os.getpid()

    def is_away(self) -> bool:
        """Whether a job that is still running has left the worker's folder. After one that has ended, it goes back."""
        if not self._has_moved:
            return False
        with self._lock:
            self._movers = {each for each in self._movers if each.running}
            if self._movers:
                return not os.path.samestat(os.stat("."), os.fstat(self._home))  # noqa: PTH116
            self._go(self._home)
            self._has_moved = False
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

        return noted
