"""Turning a child of `dramatiq` into a TaskFlow worker."""

import gc
import logging
import signal
from collections.abc import Callable
from typing import Any

import dramatiq

from taskflow.database.naming import hand_down_the_name
from taskflow.jobs.broker import broker
from taskflow.schedule.loading import load_daemon
from taskflow.worker.discovery import find_jobs
from taskflow.worker.lifecycle import Lifecycle
from taskflow.worker.runners.child import execute_order
from taskflow.worker.runners.folder import Folder
from taskflow.worker.runners.fork_server import Order, Server
from taskflow.worker.runners.forking import Forker, close_idle_connections, fork_a_server
from taskflow.worker.supervisor import Role, supervise


def start_worker(app: str | None = None) -> None:
    """Call this in the module that `dramatiq` is given. `app` stands in for TASKFLOW_APP."""
    stop_dramatiq = signal.getsignal(signal.SIGTERM)
    role = supervise()
    last = _part_to_play(role, stop_dramatiq) if role and callable(stop_dramatiq) else None
    load_daemon(app)
    find_jobs()
    gc.freeze()  # what is loaded stays, and each full collection would stop every job to go through it
    dramatiq.set_broker(broker)  # again, since the app may have set one for work of its own
    if last:
        broker.add_middleware(last)
    # Dramatiq would log each failure's traceback, which may quote the arguments. The ledger keeps it encrypted.
    logging.getLogger("dramatiq.worker.WorkerThread").setLevel(logging.CRITICAL)


def _part_to_play(role: Role, stop_dramatiq: Callable[..., Any]) -> dramatiq.Middleware:
    """It returns in each process that is to load the app: the worker's, and its fork server or else each child."""
    hand_down_the_name()
    forked = fork_a_server()
    if isinstance(forked, Forker):
        return Lifecycle(role, forked, Folder(), stop_dramatiq)
    role.give_up()
    return _Isolated(forked, None if forked.preloads() else forked.serve())


class _Isolated(dramatiq.Middleware):
    """It takes over from Dramatiq at the point where a worker would start its threads."""

    def __init__(self, server: Server, order: Order | None) -> None:
        self._server, self._order = server, order

    def before_worker_boot(self, _broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        if not self._order:
            close_idle_connections()
        execute_order(self._order or self._server.serve(), worker, shares_the_app=not self._order)
