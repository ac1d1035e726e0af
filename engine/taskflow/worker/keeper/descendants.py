"""The processes that jobs have started. They must not go on beside their run's next attempt."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def descendants(process: psutil.Process, *, within: Callable[[int], int] = os.getpgid) -> list[psutil.Process]:
    """Not those that were given a process group, or else a session, of their own. They were meant to outlive it."""
    found = []
    with suppress(psutil.Error):
        for each in process.children(recursive=True):
            with suppress(OSError):
                if each.pid != os.getpid() and within(each.pid) == within(process.pid):
                    found.append(each)
    return found


def adopt_orphans() -> None:
    """So that a program stays among this process's descendants when its parent ends, as after `sh -c "work &"`."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for each in processes:
        with suppress(psutil.Error):  # psutil knows when an id has gone to another process
            each.kill()
