"""Starting a worker's fork server, and deciding whether its children may share one loading of the app."""

import os
import socket
import threading
from contextlib import suppress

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


class Forker:
    """The worker's end of its fork server."""

    def __init__(self, pid: int, control: socket.socket) -> None:
        self._process, self._control = psutil.Process(pid), control
        self._sockets_before = _sockets()
        self._mode = b""
        self._is_alive = True
        self._sending = threading.Lock()

    def prepare(self, *, at_once: bool) -> None:
        """Once the app is loaded, and before the worker has started anything."""
        close_idle_connections()
        hazards = [f"starts the thread {name!r}" for name in _threads_lost_in_a_fork()]
        hazards += ["opens a connection"] * bool(_sockets() - self._sockets_before)
        self._mode = LOAD_EACH if hazards else PRELOAD
        if at_once and hazards:
            log.warning(
                "Each isolated attempt loads the app anew, which is slow. Loading it %s, which a fork cannot share. "
                "To avoid that, leave it until its first use.",
                " and ".join(hazards),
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


def _sockets() -> set[int]:
    return {each.fd for each in psutil.Process().net_connections("all") if each.type == socket.SOCK_STREAM}
