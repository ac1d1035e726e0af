"""The supervisor: what the first child of `dramatiq` becomes. It forks the processes that run jobs, and replaces them.

It has no thread, connection or log, and has loaded none of the user's code, so nothing a job does can stop it.
"""

import gc
import importlib
import io
import mmap
import multiprocessing
import os
import signal
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import psutil

from taskflow.base.descriptors import readable
from taskflow.worker.keeper.handle import Keeper
from taskflow.worker.keeper.launching import Forked
from taskflow.worker.keeper.verdict import LEFT, Verdict, of_exit
from taskflow.worker.placeholder import become_a_placeholder
from taskflow.worker.signals import STOP_SIGNALS, blocked_signals

TICK_SECONDS = 0.2
RESTART_SECONDS = 0.5
#: What a process gets beyond --worker-shutdown-timeout, to interrupt its jobs and hand them back.
LEAVING_SECONDS = 10
KEEPER_SECONDS = 3
#: With this many times --processes finishing their jobs beside a replacement, the next one puts off retiring.
MAX_RETIRING = 2
MAX_FAILED_BOOTS = 3


class News(Enum):
    """What a worker process tells its supervisor."""

    BOOTED = b"B"
    RETIRING = b"R"


@dataclass
class Role:
    """What a worker process is given by its supervisor."""

    keeper: Keeper
    supervisor: int
    #: The process that the `dramatiq` command started.
    launcher: int
    #: How the process before this one came to an unexpected end, if it did.
    replaces: str | None
    #: Its one byte, which the supervisor keeps, says whether too many processes are retiring.
    crowding: mmap.mmap
    #: How long its jobs may go on once it is told to stop.
    shutdown_seconds: float
    pipe: int

    @property
    def orphaned(self) -> bool:
        return os.getppid() != self.supervisor

    @property
    def crowded(self) -> bool:
        return bool(self.crowding[0])

    def give_up(self) -> None:
        """In a fork, which is no worker."""
        os.close(self.pipe)
        self.keeper.forget()

    def tell(self, news: News) -> None:
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(self.pipe, news.value)


@dataclass
class Child:
    pid: int
    keeper: Keeper
    pipe: int
    heard: set[News] = field(default_factory=set)

    def send(self, number: signal.Signals) -> None:
        os.kill(self.pid, number)  # it has not been reaped, so the id is still its own

    def kill(self, verdict: Verdict) -> None:
        self.keeper.tell(verdict=verdict)
        self.send(signal.SIGKILL)


class Supervisor:
    def __init__(self, launcher: int, processes: int, shutdown_seconds: float, on_boot: Callable[[], None]) -> None:
        self._launcher, self._on_boot = psutil.Process(launcher), on_boot
        self._shutdown_seconds = shutdown_seconds
        self._children: list[Child] = []
        #: The keepers of children that are gone, which have a lease to end.
        self._keepers: list[Keeper] = []
        self._crowding = mmap.mmap(-1, 1)
        #: One for each of --processes, in order: when a process may next be started.
        self._start_at = deque([0.0] * processes)
        #: How each of those that are yet to be replaced came to an unexpected end.
        self._ends: deque[str] = deque(maxlen=processes)
        self._stop_wanted = False
        self._kill_at: float | None = None
        self._exit_code = self._failed_boots = 0

    def run(self) -> Role:
        """Returns in each worker process. In the supervisor itself, it exits once they have all gone."""
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "_stop_wanted", True))
        while self._children or not self._stop_wanted:
            while self._lacks_a_worker():
                if role := self._fork():
                    return role
            self._listen()
            self._reap()
            self._crowding[0] = self._retiring() >= MAX_RETIRING * len(self._start_at)
            if not _is_alive(self._launcher):
                self._stop_wanted = True  # and never False, which could undo what a signal has just set
            self._enforce()
        give_up = time.monotonic() + KEEPER_SECONDS
        while time.monotonic() < give_up and not all(each.has_ended() for each in self._keepers):
            time.sleep(0.02)
        for keeper in self._keepers:
            keeper.stop()
        raise SystemExit(self._exit_code)

    def _lacks_a_worker(self) -> bool:
        is_due = not self._stop_wanted and time.monotonic() >= self._start_at[0]
        return is_due and len(self._children) - self._retiring() < len(self._start_at)

    def _retiring(self) -> int:
        return sum(News.RETIRING in each.heard for each in self._children)

    def _fork(self) -> Role | None:
        keeper, supervisor = Keeper(Forked), os.getpid()
        replaces = self._ends.popleft() if self._ends else None
        ours, theirs = os.pipe()
        sys.stderr.flush()
        # Until the child has its own handlers, a signal would be taken by its copy of the supervisor's.
        with blocked_signals():
            if pid := os.fork():
                os.close(theirs)
                self._children.append(Child(pid, keeper, ours))
                self._start_at.popleft()
                self._start_at.append(time.monotonic() + RESTART_SECONDS)
                return None
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)  # until it has booted, it has nothing to finish
        for pipe in (ours, *(each.pipe for each in self._children)):
            os.close(pipe)
        for other in (*self._keepers, *(each.keeper for each in self._children)):
            other.forget()
        os.set_blocking(theirs, False)
        return Role(keeper, supervisor, self._launcher.pid, replaces, self._crowding, self._shutdown_seconds, theirs)

    def _listen(self, seconds: float = TICK_SECONDS) -> None:
        ready = readable([each.pipe for each in self._children], seconds)
        for child in (each for each in self._children if each.pipe in ready):
            news = {News(bytes([each])) for each in os.read(child.pipe, 4096)}
            child.heard |= news
            if News.BOOTED in news:
                self._on_boot()
            if not news:
                time.sleep(0.01)  # it has closed the pipe, and is about to exit

    def _reap(self) -> None:
        for child in list(self._children):
            pid, status = os.waitpid(child.pid, os.WNOHANG)
            if pid:
                self._listen(0)
                self._bury(child, os.waitstatus_to_exitcode(status))
            else:
                child.keeper.tend()
        for keeper in [each for each in self._keepers if each.has_ended()]:
            self._keepers.remove(keeper)
            keeper.forget()

    def _bury(self, child: Child, code: int) -> None:
        self._children.remove(child)
        os.close(child.pipe)
        verdict = child.keeper.verdict() or of_exit(code)
        child.keeper.tell(verdict=verdict)
        self._keepers.append(child.keeper)
        end = f"The worker {child.pid} {verdict.cause}."
        if code or News.RETIRING not in child.heard:
            self._ends.append(end)
        self._failed_boots = 0 if News.BOOTED in child.heard else self._failed_boots + 1
        # An exit code means a bad setting or import, which it has reported. A signal may have come from outside.
        if not self._stop_wanted and self._failed_boots >= (1 if code >= 0 else MAX_FAILED_BOOTS * len(self._start_at)):
            self._stop_wanted, self._exit_code = True, max(code, 1)
            if code < 0:
                print(f"Error: {end} That keeps happening as it loads the jobs.", file=sys.stderr)

    def _enforce(self) -> None:
        if self._stop_wanted and self._kill_at is None:
            self._kill_at = time.monotonic() + self._shutdown_seconds + LEAVING_SECONDS
            for child in self._children:
                child.send(signal.SIGTERM)
        for child in self._children if self._kill_at and time.monotonic() > self._kill_at else ():
            child.kill(LEFT)


def supervise() -> Role | None:
    """Become the supervisor, if `dramatiq` started this process as a worker. Returns in the forked worker."""
    process: Any = multiprocessing.current_process()
    parent = multiprocessing.parent_process()
    if parent is None or getattr(process._target, "__name__", None) != "worker_process":
        return None
    flags: Namespace
    flags, number, *_, has_booted = process._args
    if number:
        become_a_placeholder(parent.sentinel, has_booted.set)
    # A worker that died while it set the event would keep its lock, and the launcher would wait for ever.
    on_boot, has_booted.set = has_booted.set, lambda: None
    with suppress(ImportError):
        importlib.import_module("psycopg")  # once, and not in each worker and each keeper
    _write_directly(flags.log_file)
    gc.freeze()  # or the first collection in each fork would write to all that is loaded, and so copy it
    return Supervisor(int(parent.pid or 0), flags.processes, flags.worker_shutdown_timeout / 1000, on_boot).run()


def _write_directly(log_file: str | None) -> None:
    """Dramatiq's pipe to its parent carries framed messages, which one interrupted write would garble for good."""
    target = os.open(log_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666) if log_file else os.dup(2)
    # With no buffer, whose lock a job's forked child could inherit while another thread holds it.
    stream = io.TextIOWrapper(io.FileIO(target, "w"), "utf-8", "backslashreplace", write_through=True)
    sys.stdout = sys.stderr = stream


def _is_alive(process: psutil.Process) -> bool:
    """Not by `getppid`: under the fork server, which is Python 3.14's default, that is another process."""
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
