"""Starting a worker's fork server, and deciding whether its children may share one loading of the app."""

import logging
import os
import socket
import stat
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from taskflow.base.descriptors import readable
from taskflow.database.pools import shared_pool
from taskflow.hosting import current_host
from taskflow.hosting.logs.background import BackgroundLog
from taskflow.worker.keeper.descendants import descendants, kill_all
from taskflow.worker.runners.fork_server import LOAD_EACH, ORDER, PRELOAD, Server
from taskflow.worker.signals import blocked_signals

log = BackgroundLog(__name__)
#: The engine's threads that loading an app can start. A child makes them anew.
_OWN_THREADS = {"deadlines", "log", "publisher", "taskflow event loop"}
TRIAL_SECONDS = 5
LISTED = 3


class Forker:
    """The worker's end of its fork server."""

    def __init__(self, pid: int, control: socket.socket) -> None:
        self._process, self._control = psutil.Process(pid), control
        self._open_before = _descriptors()
        #: Whether the server has yet to load the app that its children are to share.
        self.is_loading = False
        self._mode = b""
        self._is_alive = True
        self._sending = threading.Lock()

    def prepare(self, *, at_once: bool) -> None:
        """Once the app is loaded, and before the worker has started anything."""
        close_idle_connections()
        hazards = [f"starts the thread {name!r}" for name in _threads_lost_in_a_fork()]
        hazards += [f"opens {name}" for name in _names_of({number for number, _ in _descriptors() - self._open_before})]
        self._mode, self.is_loading = LOAD_EACH if hazards else PRELOAD, not hazards
        if at_once and hazards:
            log.warning(
                "Each isolated attempt loads the app anew, which is slow. Loading it %s, which a fork cannot share. "
                "To avoid that, leave it until its first use.",
                " and ".join(hazards[:LISTED]),
            )
        if at_once:
            with suppress(OSError):
                self._wake()

    def order(self, max_memory: int | None, *descriptors: int) -> None:
        with self._sending:
            self._wake()
            socket.send_fds(self._control, [ORDER.pack(max_memory or 0)], descriptors)

    def is_alive(self) -> bool:
        """The server never writes, so there is something to read only once it is gone."""
        self._is_alive = self._is_alive and not readable([self._control.fileno()], 0)
        return self._is_alive

    def close(self) -> None:
        self._is_alive = False
        kill_all([*descendants(self._process), self._process])
        with suppress(psutil.Error):
            self._process.wait(1)

    def _wake(self) -> None:
        if self._mode:
            self._control.sendall(self._mode)
            self._mode = b""


def fork_a_server() -> Forker | Server:
    """Returns twice: a `Forker` in this process, and the `Server` in the new one."""
    ours, theirs = socket.socketpair()
    worker = os.getpid()
    with blocked_signals():
        pid = os.fork()
        (theirs if pid else ours).close()
        return Forker(pid, ours) if pid else Server(theirs, worker)


def close_idle_connections() -> None:
    """Such as the one with which an app creates its tables as it loads."""
    shared_pool().close()
    if engine := current_host().engine:
        engine.dispose()


def _threads_lost_in_a_fork() -> list[str]:
    """Some libraries start theirs again in a child, as OpenTelemetry's SDK does. Only a trial shows that."""
    if not (before := _threads()):
        return []
    if not (pid := os.fork()):
        os._exit(len(_threads()) < len(before))
    trial = psutil.Process(pid)
    with suppress(psutil.TimeoutExpired):
        return before if trial.wait(TRIAL_SECONDS) else []
    trial.kill()
    trial.wait()
    return before


def _threads() -> list[str]:
    others = (each.name for each in threading.enumerate() if each is not threading.main_thread())
    return sorted(name for name in others if name not in _OWN_THREADS)


def _descriptors() -> set[tuple[int, int]]:
    """Each with its inode. Forks would share a file's position or a connection's bytes, but can share these."""
    handlers = (each() for each in logging._handlerList)  # type: ignore[attr-defined]
    of_logs = {it.fileno() for each in handlers if isinstance(each, logging.FileHandler) and (it := each.stream)}
    found = set()
    for number in {int(each.name) for each in Path("/dev/fd").iterdir()} - of_logs:
        with suppress(OSError):  # the listing's own
            status = os.fstat(number)
            if not (stat.S_ISCHR(status.st_mode) or (stat.S_ISSOCK(status.st_mode) and _sends_datagrams(number))):
                found.add((number, status.st_ino))
    return found


def _sends_datagrams(number: int) -> bool:
    was_blocking = os.get_blocking(number)
    with socket.socket(fileno=os.dup(number)) as duplicate:
        os.set_blocking(number, was_blocking)  # a default timeout changes that for both
        return duplicate.type == socket.SOCK_DGRAM


def _names_of(numbers: set[int]) -> list[str]:
    files = {each.fd: each.path for each in psutil.Process().open_files()} if numbers else {}
    return sorted({files.get(each, "a connection or a pipe") for each in numbers})
