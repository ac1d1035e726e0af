"""Ending a child that a job has forked."""

import os
import sys
import traceback
from contextlib import AbstractContextManager
from typing import NoReturn

#: How many lie between the first process and this one. To ask for its id would take two system calls for each job.
_forks = 0


def _count_a_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_a_fork)


class ForkEndsHere(AbstractContextManager["ForkEndsHere"]):
    """A child that is forked inside the block exits at its end, as a script would, and never goes on as the engine.

    With a `complaint`, getting there without an exception is an error too.
    """

    def __init__(self, complaint: str | None = None) -> None:
        self._forks, self._complaint = _forks, complaint

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if _forks != self._forks:
            _exit(error or SystemExit(self._complaint))


def _exit(error: BaseException) -> NoReturn:
    """Without the `atexit` functions, which are the parent's."""
    status = 1
    try:
        if not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif error.code is None or isinstance(error.code, int):
            status = (error.code or 0) & 0xFF
        else:
            print(error.code, file=sys.stderr)
        traceback.clear_frames(error.__traceback__)  # which closes the files that only they held
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
