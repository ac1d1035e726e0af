"""Turning a child of `dramatiq` into a TaskFlow worker."""

import gc
import logging
import signal

import dramatiq

from taskflow.jobs.broker import broker
from taskflow.schedule.loading import load_daemon
from taskflow.worker.lifecycle import Lifecycle
from taskflow.worker.supervisor import supervise


def start_worker(app: str | None = None) -> None:
    """Call this in the module that `dramatiq` is given. `app` stands in for TASKFLOW_APP."""
    stop_dramatiq = signal.getsignal(signal.SIGTERM)
    role = supervise()
    load_daemon(app)
    gc.freeze()  # what is loaded stays, and each full collection would stop every job to go through it
    dramatiq.set_broker(broker)  # again, since the app may have set one for work of its own
    if role and callable(stop_dramatiq):
        broker.add_middleware(Lifecycle(role, stop_dramatiq))
    # Dramatiq would log each failure's traceback, which may quote the arguments. The ledger keeps it encrypted.
    logging.getLogger("dramatiq.worker.WorkerThread").setLevel(logging.CRITICAL)
