"""The fork server: a process beside each worker's, which forks a child for an attempt, watches it, and kills it.

A worker cannot fork safely, since its other jobs hold locks and connections. So the server is forked before the app is
loaded, and loads it only when it is first needed. It runs no job, and no job's GIL can delay a kill.
"""

import json
import math
import mmap
import os
import signal
import socket
import struct
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import psutil

from taskflow.base.descriptors import readable
from taskflow.worker.keeper.descendants import descendants, kill_all
from taskflow.worker.signals import blocked_signals, handle_signals

#: The first byte that a server gets: whether it loads the app once, or each child does.
PRELOAD, LOAD_EACH = b"P", b"E"
#: Each further message is a child's `max_memory`, or 0, and comes with the descriptors of an `Order`.
ORDER = struct.Struct("q")
#: How long a child gets to unwind, once it is told to stop or has passed a timeout.
GRACE_SECONDS = 2
#: How long a child may take to get as far as its job, which is no part of the timeout.
LOAD_SECONDS = 600
TICK_SECONDS = 0.25
MEMORY_SECONDS = 0.02
LIST_SECONDS = 0.25


class Order(NamedTuple):
    #: Between the worker and the child.
    channel: int
    #: Into the attempt's output.
    output: int
    #: The worker shuts its end to stop the child, which both it and the server see. The server answers with an `Exit`.
    line: int
    #: Memory that the child shares with the server, where it keeps the time of its next timeout.
    deadline: "memoryview[float]"


class Exit(NamedTuple):
    #: Negative for a signal, as in `subprocess`.
    code: int
    #: What it had, in bytes, if that is why it was killed.
    memory: int | None
    is_overdue: bool


@dataclass
class _Child:
    process: psutil.Process
    line: int
    deadline: "memoryview[float]"
    max_memory: int
    list_at: float
    kill_at: float = math.inf
    too_much: int | None = None
    is_overdue: bool = False
    programs: set[psutil.Process] = field(default_factory=set)
    programs_memory: int = 0

    def watch(self, now: float) -> None:
        if now >= self.list_at:
            self.list_at = now + LIST_SECONDS
            self._list_programs()
            self.programs_memory = sum(map(_own_memory, self.programs)) if self.max_memory else 0
        with suppress(psutil.Error):
            if self.max_memory and (used := self.process.memory_info().rss + self.programs_memory) > self.max_memory:
                self.too_much, self.kill_at = self.too_much or used, now
        self.is_overdue |= now > self.deadline[0] + GRACE_SECONDS
        if now >= self.kill_at or self.is_overdue:
            self.kill()

    def kill(self) -> None:
        self._list_programs()
        kill_all([self.process, *self.programs])

    def _list_programs(self) -> None:
        """With those that it had, which are nobody's descendants once their parent has gone."""
        self.programs = {
            *filter(psutil.Process.is_running, self.programs),
            *descendants(self.process, within=os.getsid),
        }


class Server:
    """This object lives in the server, and a `Forker` talks to it."""

    def __init__(self, control: socket.socket, worker: int) -> None:
        self._control, self._worker = control, worker
        self._children: list[_Child] = []
        ignore_stop_signals()

    def preloads(self) -> bool:
        """It waits until the worker first needs it."""
        while not self._readable([self._control.fileno()], 1):
            pass
        return (self._control.recv(1) or self._exit()) == PRELOAD

    def serve(self) -> Order:
        """Returns in each child. In the server itself, it exits with the worker."""
        ignore_stop_signals()  # again, since the app may have set handlers as it loaded
        woken, waking = socket.socketpair()
        waking.setblocking(False)
        before = signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(waking.fileno(), warn_on_full_buffer=False)
        while not (order := self._round(woken)):
            pass
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, before)
        for each in (woken, waking, self._control):
            each.close()
        for child in self._children:
            os.close(child.line)
        return order

    def _round(self, woken: socket.socket) -> Order | None:
        lines = [each.line for each in self._children if each.kill_at == math.inf]
        seconds = MEMORY_SECONDS if any(each.max_memory for each in self._children) else TICK_SECONDS
        ready = self._readable([self._control.fileno(), woken.fileno(), *lines], seconds)
        if woken.fileno() in ready:
            woken.recv(4096)
        now = time.monotonic()
        for child in list(self._children):
            if child.line in ready:
                child.kill_at = min(child.kill_at, now + GRACE_SECONDS)
            if not self._reap(child):
                child.watch(now)
        return self._fork() if self._control.fileno() in ready else None

    def _fork(self) -> Order | None:
        message, descriptors, *_ = socket.recv_fds(self._control, ORDER.size, 3)
        if not message:
            self._exit()
        channel, output, line = descriptors
        order = Order(channel, output, line, memoryview(mmap.mmap(-1, 8)).cast("d"))
        order.deadline[0] = math.inf
        sys.stdout.flush()
        with blocked_signals():
            if not (pid := os.fork()):
                ignore_stop_signals()
                for each in descriptors:
                    os.set_inheritable(each, False)
                return order
        os.close(order.channel)
        os.close(order.output)
        [max_memory] = ORDER.unpack(message)
        self._children.append(
            _Child(psutil.Process(pid), line, order.deadline, max_memory, time.monotonic() + LIST_SECONDS)
        )
        return None

    def _reap(self, child: _Child) -> bool:
        pid, status = os.waitpid(child.process.pid, os.WNOHANG)
        if pid:
            if status or child.kill_at < math.inf:  # they must not go on beside the run's next attempt
                kill_all(child.programs)
            with suppress(OSError):
                os.write(
                    child.line,
                    json.dumps(Exit(os.waitstatus_to_exitcode(status), child.too_much, child.is_overdue)).encode(),
                )
            os.close(child.line)
            self._children.remove(child)
        return bool(pid)

    def _readable(self, descriptors: list[int], seconds: float) -> set[int]:
        if os.getppid() != self._worker:  # a job's fork may keep its end of the socket open
            self._exit()
        return readable(descriptors, seconds)

    def _exit(self) -> NoReturn:
        """The worker is gone, and its runs are about to start again elsewhere."""
        for child in self._children:
            child.kill()
        for child in self._children:
            os.waitpid(child.process.pid, 0)
        os._exit(0)


def ignore_stop_signals() -> None:
    """A signal to the whole group is the worker's to act on, which lets its runs finish."""
    handle_signals(lambda _number, _frame: None)


def _own_memory(process: psutil.Process) -> int:
    """Without the pages that it shares, as a fork does with its parent."""
    with suppress(psutil.Error):
        return int(process.memory_full_info().uss)
    return 0
