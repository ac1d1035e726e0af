"""Each queue at a glance."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from taskflow.jobs.definition import known_jobs
from taskflow.ledger.backlog import DUE
from taskflow.ledger.leases import WORKER, live_processes
from taskflow.ledger.pauses import paused_queues
from taskflow.ledger.tables import FAILED, QUEUED, RUNNING, SUSPENDED, ended_as, runs, state_is


@dataclass
class QueueStatus:
    queue: str
    waiting: int = 0
    delayed: int = 0
    running: int = 0
    suspended: int = 0
    failed: int = 0
    #: When the run that has waited longest fell due.
    oldest: datetime | None = None
    workers: int = 0
    paused: bool = False


def queue_statuses(db: Session) -> list[QueueStatus]:
    """Every queue that a job declares, has live or failed runs, or is paused."""
    paused = paused_queues(db)
    found = {name: QueueStatus(name) for name in {job.queue_name for job in known_jobs().values()} | paused}
    counts = (func.count().filter(DUE), func.count().filter(~DUE), func.min(runs.c.run_at).filter(DUE))
    for name, waiting, delayed, oldest in db.execute(
        select(runs.c.queue, *counts).where(state_is(QUEUED)).group_by(runs.c.queue)
    ):
        status = found.setdefault(name, QueueStatus(name))
        status.waiting, status.delayed, status.oldest = waiting, delayed, oldest
    for state, condition in {
        RUNNING: state_is(RUNNING),
        SUSPENDED: state_is(SUSPENDED),
        FAILED: ended_as(FAILED),
    }.items():
        for name, count in db.execute(select(runs.c.queue, func.count()).where(condition).group_by(runs.c.queue)):
            setattr(found.setdefault(name, QueueStatus(name)), state, count)
    workers = live_processes(db, WORKER)
    for name, status in found.items():
        status.paused = name in paused
        status.workers = sum(worker.serves(name) for worker in workers)
    return [found[name] for name in sorted(found)]
