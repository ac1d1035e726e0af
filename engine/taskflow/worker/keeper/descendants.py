"""The processes that jobs have started. They must not go on beside their run's next attempt."""

import os
from collections.abc import Iterable
from contextlib import suppress

import psutil


def descendants(process: psutil.Process) -> list[psutil.Process]:
    """Not those that were given a process group of their own, which were meant to outlive their parent."""
    found = []
    with suppress(psutil.Error):
        for each in process.children(recursive=True):
            with suppress(OSError):
                if each.pid != os.getpid() and os.getpgid(each.pid) == os.getpgid(process.pid):
                    found.append(each)
    return found


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for each in processes:
        with suppress(psutil.Error):  # psutil knows when an id has gone to another process
            each.kill()
