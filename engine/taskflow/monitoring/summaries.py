"""Runs counted for operators: by queue, by the cause of their failure, and by when they ended."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from heapq import nlargest
from typing import Any

from sqlalchemy import ScalarSelect, func, select
from sqlalchemy.orm import Session

from taskflow import clock
from taskflow.history import get_runs
from taskflow.hosting import current_host
from taskflow.jobs.definition import known_jobs
from taskflow.ledger.backlog import DUE
from taskflow.ledger.failure_groups import Failure, failures
from taskflow.ledger.leases import WORKER, live_processes
from taskflow.ledger.pauses import paused_queues
from taskflow.ledger.tables import DONE, FAILED, QUEUED, RUNNING, SUSPENDED, ended_as, runs, state_is
from taskflow.schedule.entry import EMAIL_JOB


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
    # The job that mails an entry's output is loaded in every app, but can get runs only where mail can be sent.
    declared = {job.queue_name for name, job in known_jobs().items() if name != EMAIL_JOB or current_host().send_mail}
    found = {name: QueueStatus(name) for name in declared | paused}
    counts = (func.count().filter(DUE), func.count().filter(~DUE), func.min(runs.c.run_at).filter(DUE))
    queued = select(runs.c.queue, *counts).where(state_is(QUEUED)).group_by(runs.c.queue)
    for name, waiting, delayed, oldest in db.execute(queued):
        found[name] = QueueStatus(name, waiting, delayed, oldest=oldest)
    for state in (RUNNING, SUSPENDED, FAILED):
        condition = ended_as(state) if state == FAILED else state_is(state)
        for name, count in db.execute(select(runs.c.queue, func.count()).where(condition).group_by(runs.c.queue)):
            setattr(found.setdefault(name, QueueStatus(name)), state, count)
    workers = live_processes(db, WORKER)
    for name, status in found.items():
        status.paused = name in paused
        status.workers = sum(worker.serves(name) for worker in workers)
    return [found[name] for name in sorted(found)]


@dataclass(frozen=True)
class FailureGroup:
    #: For `RunFilter.group`.
    group: str
    job: str
    cause: str
    runs: int
    first_at: datetime
    last_at: datetime
    #: The newest run of the group, and its whole reason.
    example: int
    reason: str | None


def failure_groups(db: Session, *, limit: int) -> tuple[list[FailureGroup], int]:
    """The runs that have failed for good, by job, cause and message, and how many are in none of these groups.

    The largest group comes first.
    """
    total = db.execute(select(func.count()).select_from(runs).where(ended_as(FAILED))).scalar_one()
    alike: dict[str, list[Failure]] = defaultdict(list)
    for failure in failures(db):
        alike[failure.group].append(failure)
    largest = nlargest(limit, ((len(each), max(each)) for each in alike.values()))
    reasons = {run.id: run.reason for run in get_runs(db, [newest.id for _, newest in largest])}
    groups = []
    for count, (run_id, job, cause, _, group) in largest:
        ends = [each.finished_at for each in alike[group]]
        groups.append(FailureGroup(group, job, cause, count, min(ends), max(ends), run_id, reasons.get(run_id)))
    return groups, max(total - sum(each.runs for each in groups), 0)


@dataclass(frozen=True)
class Bucket:
    start: datetime
    done: int
    failed: int


def recent_activity(db: Session, *, width: timedelta, buckets: int) -> list[Bucket]:
    """Oldest first. The last bucket is still filling."""
    latest = datetime.fromtimestamp(clock.now().timestamp() // width.total_seconds() * width.total_seconds(), UTC)
    starts = [latest - width * ago for ago in reversed(range(buckets))]
    # A count for each bucket reads a range of the index and nothing else, where GROUP BY would compute on each row.
    counts = db.execute(
        select(*(_ended(state, start, start + width) for start in starts for state in (DONE, FAILED)))
    ).one()
    return [Bucket(start, counts[2 * index], counts[2 * index + 1]) for index, start in enumerate(starts)]


def ended_within(db: Session, state: str, span: timedelta) -> int:
    now = clock.now()
    return int(db.execute(select(_ended(state, now - span, now + span))).scalar_one())


def _ended(state: str, start: datetime, end: datetime) -> ScalarSelect[Any]:
    ended = (runs.c.finished_at >= start) & (runs.c.finished_at < end)
    return select(func.count()).select_from(runs).where(state_is(state), ended).scalar_subquery()
