"""What needs attention about the workers, and about the runs that wait for them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from sqlalchemy import exists, func, select
from sqlalchemy.orm import Session

from taskflow.database.schema import db_now, unindexed
from taskflow.hosting.current import per_host
from taskflow.hosting.extension import Finding
from taskflow.jobs.definition import known_jobs, known_shapes
from taskflow.ledger.backlog import DUE, MEETS_A_QUARANTINE, job_names, may_start
from taskflow.ledger.bookmarks import Recheck, in_lane, move_bookmarks
from taskflow.ledger.leases import ABANDONED, ANY_LAPSED, BEAT, WORKER, Process, live_processes
from taskflow.ledger.misfits import any_may_take, may_fit
from taskflow.ledger.pauses import NOT_PAUSED
from taskflow.ledger.tables import IS_SUSPECT, MISFITS, QUEUED, attempts, runs, state_guard, stopping
from taskflow.monitoring.lists import LISTED, worst_first
from taskflow.monitoring.stalls import stall_seconds, stalls

#: The keys of these findings that mean that some runs have no worker.
UNSERVED = ("workers", "unknown-jobs", "misfits")
_without_a_lease = per_host(Recheck)


def worker_findings(db: Session) -> list[Finding]:
    workers = live_processes(db, WORKER)
    everyone = workers + live_processes(db, BEAT)
    return [
        *_unserved_work(db, workers),
        *_misfits(db, workers),
        *_stalls(db),
        *_lost_workers(db),
        *_crowded_quarantines(db),
        *_troubles(everyone),
        *_stuck_threads(db),
        *_clocks(everyone),
    ]


def _unserved_work(db: Session, workers: Sequence[Process]) -> Iterator[Finding]:
    deserted: list[str] = []
    unknown: set[str] = set()
    waiting, marks = select(runs.c.job).where(in_lane(), DUE, NOT_PAUSED), move_bookmarks(db)
    names = job_names(db) if (lanes := sorted(marks.due_lanes())) else []
    for lane in lanes:
        known = {job for worker in workers if worker.serves(lane.queue) for job in worker.details["jobs"]}
        if known.issuperset(names):
            continue  # to find none would read the lane's whole backlog
        others = db.scalars(waiting.where(runs.c.job.not_in(known)).limit(100), marks.of_lane(lane)).all()
        if known:
            unknown.update(others)
        elif others and lane.queue not in deserted:
            deserted.append(lane.queue)
    page = "/runs?state=queued"
    if deserted:
        cause = f"Runs are waiting, but no worker serves the queue{'s' * (len(deserted) > 1)} {', '.join(deserted)}."
        remedy = "Start `taskflow queue:work`, with no --queue or with these among them."
        yield Finding("workers", "A queue has work but no worker", cause, remedy, page, subjects=deserted)
    if unknown:
        cause = f"Runs are waiting for a worker that knows {', '.join(sorted(unknown))}."
        remedy = "Deploy the job to the workers and check their TASKFLOW_MODULES, or cancel the runs."
        yield Finding("unknown-jobs", "No worker knows a job", cause, remedy, page, subjects=sorted(unknown))


def _misfits(db: Session, workers: Sequence[Process]) -> Iterator[Finding]:
    """Not what is wrong with the arguments, which may quote them, and this goes out by mail."""
    alike = (runs.c.queue, unindexed(runs.c.job), runs.c.misfits)
    noted = select(*alike, func.count(), func.min(runs.c.id)).where(MISFITS, state_guard(QUEUED))
    counts, examples = Counter[str](), []
    for queue, job, misfits, count, first in db.execute(noted.where(DUE, NOT_PAUSED).group_by(*alike)):
        is_known = any_may_take(workers, queue, job, misfits=None)
        if is_known and not any_may_take(workers, queue, job, misfits):
            counts[job] += count
            examples.append(first)
    if counts:
        jobs, example = worst_first(counts), min(examples)
        cause = f"Runs are waiting for a worker whose code takes their arguments: {jobs}."
        remedy = (
            f"`taskflow runs:show {example}` names what does not fit. If that is new, deploy it to the workers. If it "
            "was removed or rolled back, bring it back with a default until these runs have ended, or cancel them."
        )
        yield Finding(
            "misfits", "Runs fit no worker's code", cause, remedy, f"/runs/{example}", subjects=sorted(counts)
        )


def _stalls(db: Session) -> Iterator[Finding]:
    if found := stalls(db):
        cause = (
            f"Runs are due, such as run {found[0].run_id}, and threads are free, but nothing has started or ended "
            f"for {stall_seconds():g} s on {', '.join(each.worker.id for each in found[:LISTED])}."
        )
        remedy = "Read those workers' logs, and look for a transaction that holds locks. Otherwise restart them."
        hosts = sorted({each.worker.host for each in found})
        yield Finding("stalled", "Work has stalled", cause, remedy, f"/runs/{found[0].run_id}", subjects=hosts)


def _lost_workers(db: Session) -> Iterator[Finding]:
    if not (_without_a_lease().is_due() or db.scalar(select(ANY_LAPSED))):
        return
    # The sum hides the primary key's order, by which SQLite would walk the whole ledger.
    abandoned = select(runs.c.id, runs.c.worker).where(ABANDONED).order_by(runs.c.id + 0)
    found = db.execute(abandoned.limit(LISTED)).all()
    _without_a_lease().note(found=bool(found))
    if found:
        cause = " ".join(f"Run {run_id} was running on {worker}, which was lost." for run_id, worker in found)
        remedy = "Start `taskflow queue:work`. Any worker ends those attempts, and the runs that have tries go on."
        yield Finding("lost", "A worker was lost in mid-job", cause, remedy, f"/runs/{found[0].id}")


def _crowded_quarantines(db: Session) -> Iterator[Finding]:
    """Their due time says nothing here, since a lost run keeps its place in the queue."""
    lately = exists().where(attempts.c.run_id == runs.c.id, attempts.c.finished_at > db_now(-stall_seconds()))
    waiting = select(runs.c.id).where(
        IS_SUSPECT, state_guard(QUEUED), may_start(known_jobs()), may_fit(known_shapes()), ~lately
    )
    if found := db.scalars(waiting.where(MEETS_A_QUARANTINE).limit(LISTED)).all():
        named = ", ".join(f"run {run_id}" for run_id in found)
        cause = f"These runs lost a worker, and wait for others that did to end: {named}."
        remedy = "One may have ended a whole host, so they take turns. Start a worker on another host, or cancel one."
        yield Finding("quarantine", "Runs wait to start again", cause, remedy, f"/runs/{found[0]}")


def _troubles(processes: Sequence[Process]) -> Iterator[Finding]:
    said = [(each, trouble) for each in processes for trouble in each.details.get("troubles", ())]
    if said:
        cause = " ".join(f"The {each.kind} {each.id} {trouble.rstrip('.')}." for each, trouble in said[:LISTED])
        remedy = "It keeps trying. Mend what it names: a lock's holder is in `pg_stat_activity`. Its log says more."
        yield Finding("upkeep", "A process keeps failing", cause, remedy, subjects=sorted({e.host for e, _ in said}))


def _stuck_threads(db: Session) -> Iterator[Finding]:
    long_ago = select(stopping.c.run_id, stopping.c.worker).where(stopping.c.since < db_now(-stall_seconds()))
    if found := db.execute(long_ago.order_by(stopping.c.since).limit(LISTED)).all():
        cause = " ".join(f"An attempt of run {run_id} is over, but goes on running on {on}." for run_id, on in found)
        remedy = (
            "Its retry and its limits wait for it. That process ends with its last other job. "
            "To end it sooner, send it SIGTERM: the process id is in its name."
        )
        yield Finding("stuck", "A job ignores its interruption", cause, remedy, f"/runs/{found[0].run_id}")


def _clocks(processes: Sequence[Process]) -> Iterator[Finding]:
    if wrong := {each.host: ahead for each in processes if (ahead := each.details.get("clock_ahead"))}:
        cause = " ".join(
            f"The clock of {host} is {abs(ahead):,} s {'ahead of' if ahead > 0 else 'behind'} the database's."
            for host, ahead in sorted(wrong.items())[:LISTED]
        )
        remedy = "Run NTP on both. Slots and leases follow the database's clock, but jobs and logs read the host's."
        yield Finding("clock", "A host's clock is wrong", cause, remedy, subjects=sorted(wrong))
