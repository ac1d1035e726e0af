"""Two ways to a keeper's process. Each takes the descriptors of its input, its output and its requests."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from taskflow.worker.keeper.process import main

# An empty stand-in for the package lets it import its own few modules without all that `import taskflow` does.
_START = """
import sys, types
sys.modules["taskflow"] = package = types.ModuleType("taskflow")
package.__path__ = sys.argv[1:2]
from taskflow.worker.keeper.process import main
main(int(sys.argv[2]))
"""
_COMMAND = [sys.executable, "-P", "-c", "; ".join(_START.strip().splitlines()), str(Path(__file__).parents[2])]
#: What `ps -o comm` and `top` show on Linux for one that was forked, whose command line is its parent's.
NAME = "taskflow-keeper"
_PR_SET_NAME = 15


class Launched(Protocol):
    def poll(self) -> int | None: ...
    def kill(self) -> None: ...
    def wait(self) -> int: ...


Launch = Callable[[int, int, int], Launched]


def spawn(its_input: int, its_output: int, requests: int) -> Launched:
    """A new Python, for a process that has threads or has loaded the app."""
    return subprocess.Popen([*_COMMAND, str(requests)], stdin=its_input, stdout=its_output, pass_fds=[requests])


class Forked:
    """For a supervisor, which has neither. It shares that one's memory, and has nothing to load but the driver."""

    def __init__(self, its_input: int, its_output: int, requests: int) -> None:
        self._code: int | None = None
        self._pid = os.fork()
        if self._pid:
            return
        try:
            _keep_only(its_input, its_output, requests)
            _take_the_name()
            main(requests)
            os._exit(0)
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
        finally:
            os._exit(1)

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def kill(self) -> None:
        if self.poll() is None:  # it has not been reaped, so the id is still its own
            os.kill(self._pid, signal.SIGKILL)

    def wait(self) -> int:
        return self._reap(0) or 0

    def _reap(self, options: int) -> int | None:
        if self._code is None:
            pid, status = os.waitpid(self._pid, options)
            self._code = os.waitstatus_to_exitcode(status) if pid else None
        return self._code


def _keep_only(its_input: int, its_output: int, requests: int) -> None:
    """A pipe that it held open would hide its writer's end. The numbers stay taken, since objects still name them."""
    logging.disable()
    os.dup2(its_input, 0)
    os.dup2(its_output, 1)
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in {int(each.name) for each in Path("/dev/fd").iterdir()} - {0, 1, 2, requests, nothing}:
        os.dup2(nothing, number)


def _take_the_name() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_NAME, NAME.encode(), 0, 0, 0)
