"""The net under every other finding: a worker that could start a run, and does nothing, whatever the cause."""

from dataclasses import dataclass
from functools import cache

from sqlalchemy import ColumnElement, or_, select, true
from sqlalchemy.orm import Session

from taskflow.admission.gates import all_gates, jobs_at_gates
from taskflow.admission.policy import Situation
from taskflow.database.schema import among, db_now
from taskflow.hosting import settings
from taskflow.ledger.backlog import MEETS_A_QUARANTINE, any_run, may_start, of_jobs
from taskflow.ledger.bookmarks import Bookmarks, in_lane, move_bookmarks
from taskflow.ledger.leases import WORKER, Occupancy, Process, live_processes
from taskflow.ledger.misfits import may_fit, shapes_of
from taskflow.ledger.tables import CANCELLED, DONE, FAILED, QUEUED, RUNNING, SKIPPED, runs, state_is


@dataclass(frozen=True)
class Stall:
    worker: Process
    #: One of the runs that it should have started.
    run_id: int


def stall_seconds() -> float:
    return 2 * settings().lease_seconds


def stalls(db: Session) -> list[Stall]:
    """Read from the ledger alone, since a stalled worker's word on its own state is worth little."""
    marks = move_bookmarks(db)
    if not (lanes := marks.due_lanes()):
        return []
    workers, settled = live_processes(db, WORKER), db.execute(select(db_now(-stall_seconds()))).scalar_one()
    occupancy, overdue, found = cache(lambda: Occupancy(db, workers)), runs.c.run_at < settled, []
    # What is running is asked late, since that crosses an old version of every run while vacuum is held back.
    for worker in workers:
        its_runs, queues = runs.c.worker == worker.id, sorted({it.queue for it in lanes if worker.serves(it.queue)})
        if not queues or worker.started_at > settled or _has_ended_any(db, its_runs):
            continue
        if not _neglected(db, marks, worker, runs.c.queue.in_(queues) & overdue) or _has_started_any(db, its_runs):
            continue
        fits = _what_fits(worker, occupancy(), queues)
        run_id = _neglected(db, marks, worker, or_(*fits) & overdue) if fits else None
        # Asked last, because it reads the whole backlog: an attempt that failed has put its run back there.
        if run_id and not any_run(db, state_is(QUEUED), its_runs, runs.c.started_at > settled):
            found.append(Stall(worker, run_id))
    return found


def _what_fits(worker: Process, occupancy: Occupancy, queues: list[str]) -> list[ColumnElement[bool]]:
    """For each kind of run that it has room for."""
    async_jobs = worker.details.get("async_jobs", ())
    is_async = of_jobs(async_jobs) & ~runs.c.suspect
    kinds = {False: ~is_async, True: is_async} if async_jobs else {False: true()}
    open_to = {kind: [it for it in queues if occupancy.has_room(worker, it, is_async=kind)] for kind in kinds}
    return [which & runs.c.queue.in_(open_to[kind]) for kind, which in kinds.items() if open_to[kind]]


def _has_ended_any(db: Session, which: ColumnElement[bool], allowance: float = 0) -> bool:
    lately = runs.c.finished_at > db_now(-stall_seconds() - allowance)
    return any(any_run(db, which, state_is(state), lately) for state in (DONE, FAILED, SKIPPED, CANCELLED))


def _has_started_any(db: Session, which: ColumnElement[bool], allowance: float = 0) -> bool:
    return any_run(db, which, state_is(RUNNING), runs.c.started_at > db_now(-stall_seconds() - allowance))


def _neglected(db: Session, marks: Bookmarks, worker: Process, overdue: ColumnElement[bool]) -> int | None:
    jobs, overdue = worker.details["jobs"], overdue & may_fit(shapes_of(worker))
    # Runs that have lost a worker may have to wait for each other, which is a finding of its own.
    wanted = overdue & ~MEETS_A_QUARANTINE
    startable = select(runs.c.id).where(in_lane(), may_start(jobs), wanted).order_by(runs.c.run_at).limit(1)
    for lane in marks.due_lanes():
        if worker.serves(lane.queue) and not lane.awaits_limit and (first := db.scalar(startable, marks.of_lane(lane))):
            return int(first)
    # A gate stands open for a moment after each run, and another worker may be the one that takes them all.
    for gates in all_gates(filter(jobs.__contains__, jobs_at_gates(db))):
        gates.look(db)
        admissible = among(runs.c.id, "ids", [each.id for each in gates.admissible(db)]) & runs.c.job.in_(jobs)
        if run_id := db.scalar(select(runs.c.id).where(admissible, wanted).limit(1)):
            policies = [job.policies for job in gates.jobs.values()]
            situation = Situation(db, gates.jobs.values())  # an operator may have given a limit a longer window
            shared = (situation.terms(name, is_shared=True) for name in situation.limits)
            rates = [*(it.rate for it in policies), *(it.rate for it in shared)]
            allowance = max([*(each.seconds for each in rates if each), *(each.batch_wait for each in policies)])
            theirs = runs.c.job.in_(gates.jobs)
            if not (_has_ended_any(db, theirs, allowance) or _has_started_any(db, theirs, allowance)):
                return int(run_id)
    return None
