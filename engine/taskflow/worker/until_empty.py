"""`queue:work --stop-when-empty`."""

import os
import signal
import time

from sqlalchemy import exists, or_, select

from taskflow.admission.batches import Batches
from taskflow.database import reading
from taskflow.database.schema import db_now
from taskflow.database.service_loop import ServiceLoop
from taskflow.jobs.definition import known_jobs, known_shapes
from taskflow.ledger.backlog import DUE, EXPIRED
from taskflow.ledger.leases import ABANDONED, WORKER, live_processes
from taskflow.ledger.misfits import may_fit
from taskflow.ledger.order import IS_NEXT
from taskflow.ledger.pauses import NOT_PAUSED
from taskflow.ledger.shared_limits import stopped_for
from taskflow.ledger.tables import QUEUED, RUNNING, SUSPENDED, runs, state_is
from taskflow.ledger.waking import WAIT_IS_OVER
from taskflow.worker.discovery import new_names
from taskflow.worker.process import WorkerProcess

#: Holds the Unix time from which an empty queue ends the worker.
STOP_WHEN_EMPTY = "TASKFLOW_STOP_WHEN_EMPTY"
SOON_SECONDS = 60


def stop_when_empty(process: WorkerProcess) -> None:
    """If the environment asks for that."""
    if (setting := os.environ.pop(STOP_WHEN_EMPTY, None)) is None:
        return

    def look() -> float:
        is_idle = time.time() >= float(setting) and not process.draining and process.idle
        Batches.waits_for_more = not is_idle
        if is_idle and not _anything_left(process) and not new_names():
            process.drain()
            os.kill(process.role.launcher, signal.SIGTERM)
        return 0.1

    ServiceLoop("look for what is left to do").start(look)


def _anything_left(process: WorkerProcess) -> bool:
    soon = DUE | ((runs.c.failures > 0) & (runs.c.run_at <= db_now(SOON_SECONDS)))
    # A run behind another of its order key is waited for only as long as that one is.
    soon &= may_fit(known_shapes()) & IS_NEXT
    for name, job in known_jobs().items():
        if limits := {each.name for each in job.policies.limits}:
            soon &= (runs.c.job != name) | ~stopped_for(SOON_SECONDS, limits)
    waiting = state_is(QUEUED) & (soon | EXPIRED) & NOT_PAUSED & runs.c.job.in_(known_jobs()) & process.scope.served
    with reading() as db:
        mine = process.lease.details["launcher"]
        siblings = [each.id for each in live_processes(db, WORKER) if each.details.get("launcher") == mine]
        running = state_is(RUNNING) & runs.c.worker.in_(siblings)
        waking = state_is(SUSPENDED) & WAIT_IS_OVER
        # One statement, so that a run cannot slip from one state to the other unseen.
        return bool(db.scalar(select(or_(*(exists().where(each) for each in (waiting, ABANDONED, running, waking))))))
