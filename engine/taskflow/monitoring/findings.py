"""What needs attention now, in sentences. Alerts, the dashboard, the metrics and the doctor all ask here."""

from collections.abc import Iterator
from datetime import timedelta

import redis
from sqlalchemy import ColumnElement, exists, func, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from taskflow.base.plurals import plural
from taskflow.database import cause_of, on_postgresql, reading
from taskflow.database.errors import sqlstate
from taskflow.database.schema import db_now, unindexed
from taskflow.hosting import current_host, settings
from taskflow.hosting.current import per_host
from taskflow.hosting.extension import Finding
from taskflow.ledger.backlog import any_run
from taskflow.ledger.bookmarks import Recheck
from taskflow.ledger.leases import BEAT, live_processes
from taskflow.ledger.messages.redis_queues import redis_queues
from taskflow.ledger.order import HOLDS_OTHERS
from taskflow.ledger.probe import probe_database
from taskflow.ledger.tables import CANCELLED, DONE, FAILED, HOLDS, SUSPENDED, Cause, ended_as, runs, state_is
from taskflow.ledger.undos import IS_AN_UNDO
from taskflow.monitoring.alerts import webhook_findings
from taskflow.monitoring.lists import some_of, worst_first
from taskflow.monitoring.vacuum import vacuum_findings
from taskflow.monitoring.worker_findings import UNSERVED, worker_findings
from taskflow.schedule import schedule, schedule_clock
from taskflow.schedule.tables import entries

#: Failures less than this far apart are one incident.
QUIET_SECONDS = 15 * 60
SKIPS_TO_TOLERATE = 2
#: Longer than the wait for a `schedule:run` from cron.
OVERDUE = timedelta(seconds=90)
_before = runs.alias("before")
#: A first undo waits for its workflow's parts and threads, and any other for the undo before it.
PATIENCE_SECONDS = 600
_HELD_UP = (runs.c.cause == Cause.UNDO) & (
    (runs.c.blocked_by.is_(None) & (runs.c.created_at < db_now(-PATIENCE_SECONDS)))
    | exists().where(_before.c.id == runs.c.blocked_by, _before.c.state == CANCELLED)
)
_for_a_person = per_host(Recheck)


def current_findings() -> list[Finding]:
    return [*database_findings(), *other_findings()]


def other_findings() -> list[Finding]:
    """All that is left to ask once the database is known to work."""
    with current_host().context(), reading() as db:
        of_workers = worker_findings(db)
        unserved = any(each.key in UNSERVED for each in of_workers)
        return [
            *beat_findings(db),
            *of_workers,
            *redis_findings(),
            *vacuum_findings(db),
            *webhook_findings(db),
            *_failures(db),
            *_workflows(db),
            *_held_keys(db),
            *_blocked_entries(db, started_only=unserved),
            *current_host().findings(db),
        ]


def database_finding(error: DBAPIError) -> Finding:
    answered = bool(sqlstate(error)) and not error.connection_invalidated
    title = "The database refuses work" if answered or not on_postgresql() else "The database is unreachable"
    remedy = "Bring it back, or mend what it names. Every process reconnects, and nothing that was accepted is lost."
    return Finding("database", title, f"{title}: {cause_of(error)}", remedy)


def database_findings() -> Iterator[Finding]:
    """Like Redis, it may answer reads and pings while it takes no writes."""
    try:
        probe_database()
    except DBAPIError as error:
        yield database_finding(error)


def redis_findings() -> Iterator[Finding]:
    try:
        if settings().queue_connection == "redis":
            redis_queues().probe()
    except Exception as error:
        away = isinstance(error, redis.ConnectionError | redis.TimeoutError)
        title = "Redis is unreachable" if away else "Redis refuses work"
        remedy = "Bring Redis back, empty if need be, or correct its URL. Until then workers poll the database."
        yield Finding("redis", title, f"{title}: {error}", remedy)


def beat_findings(db: Session) -> Iterator[Finding]:
    if not live_processes(db, BEAT):
        remedy = "Start `taskflow schedule:work`. It catches up on what it missed, as each entry's policy says."
        yield Finding(
            "beat", "No beat is alive", "No beat is alive, so nothing is being scheduled.", remedy, "/schedule"
        )
    elif overdue := _overdue_entries(db):
        cause = f"A beat is alive, but these entries are overdue: {some_of(overdue)}."
        remedy = "Read the beat's log, and restart it with the code that the workers have."
        yield Finding("beat", "The beat is not planning", cause, remedy, "/schedule")


def _overdue_entries(db: Session) -> list[str]:
    late = select(entries.c.name, entries.c.command).where(entries.c.next_slot < schedule_clock.now(db) - OVERDUE)
    return [name for name, command in db.execute(late) if command or name in schedule.entries()]


def _failures(db: Session) -> Iterator[Finding]:
    recent = state_is(FAILED) & (runs.c.finished_at > db_now(-QUIET_SECONDS))
    name = func.coalesce(runs.c.schedule, runs.c.job)
    lately = db.execute(select(name, func.count(), func.max(runs.c.id)).where(recent).group_by(name)).all()
    failing = {name: run_id for name, run_id in _failing_entries(db) if name not in [row[0] for row in lately]}
    if not lately and not failing:
        return
    sentences = []
    if total := sum(count for _, count, _ in lately):
        jobs = worst_first({job: count for job, count, _ in lately})
        sentences.append(f"{plural(total, 'run')} failed for good in the last {QUIET_SECONDS // 60} minutes: {jobs}.")
    if failing:
        sentences.append(f"These entries have not succeeded since they failed: {some_of(list(failing))}.")
    latest = max([*(run_id for *_, run_id in lately), *failing.values()])
    cause = f"{' '.join(sentences)} The latest is run {latest}: {_reason(db, latest)}."
    remedy = f"See why with `taskflow runs:show {latest}`, mend the cause, and retry."
    subjects = [*(row[0] for row in lately), *failing]
    yield Finding("failures", "Runs have failed", cause, remedy, "/runs?state=failed", True, subjects, flaps=True)


def _failing_entries(db: Session) -> list[tuple[str, int]]:
    """A nightly entry has not recovered just because its failure is an hour old."""
    failed = ended_as(FAILED) & runs.c.schedule.in_(select(entries.c.name))
    last = select(runs.c.schedule, func.max(runs.c.id).label("id")).where(failed).group_by(runs.c.schedule).subquery()
    recovered = exists().where(runs.c.schedule == last.c.schedule, runs.c.id > last.c.id, state_is(DONE))
    return [(name, run_id) for name, run_id in db.execute(select(last).where(~recovered).order_by(last.c.id.desc()))]


def _blocked_entries(db: Session, *, started_only: bool) -> Iterator[Finding]:
    """While no worker serves a queue, a blocker that has never started is that same incident."""
    blocker = runs.alias("blocker")
    blocking = (blocker.c.id == runs.c.blocked_by) & blocker.c.finished_at.is_(None) & ~blocker.c.may_overlap
    skipping = select(runs.c.schedule, runs.c.slots, runs.c.blocked_by).join(entries, entries.c.last_skip == runs.c.id)
    still = exists().where(blocking, blocker.c.attempt >= int(started_only))
    worst = (runs.c.slots.desc(), runs.c.id)
    found = db.execute(skipping.where(runs.c.slots > SKIPS_TO_TOLERATE, still).order_by(*worst).limit(5)).all()
    if found:
        cause = " ".join(f"{name!r} has skipped {slots:,} slots behind run {run}." for name, slots, run in found)
        remedy = "Cancel the run if it hangs, or let the entry go on beside it with `taskflow schedule:clear-cache`."
        page, names = f"/runs/{found[0].blocked_by}", [row.schedule for row in found]
        yield Finding("blocked", "An entry keeps being skipped", cause, remedy, page, subjects=names, flaps=True)


def _workflows(db: Session) -> Iterator[Finding]:
    """Those that wait for a person: they are held, or their undos have stopped."""
    any_suspended = _any_suspended_for_a_person(db)
    if any_suspended:
        yield from _held_workflows(db)
    yield from _stopped_undos(db, any_suspended=any_suspended)


def _any_suspended_for_a_person(db: Session) -> bool:
    """The look crosses an old version of every suspension."""
    if not _for_a_person().is_due():
        return False
    found = any_run(db, state_is(SUSPENDED), runs.c.cause.in_(HOLDS) | _HELD_UP)
    _for_a_person().note(found=found)
    return found


def _held_workflows(db: Session) -> Iterator[Finding]:
    yield from _by_job(
        db,
        state_is(SUSPENDED) & (runs.c.cause == Cause.RENAMED),
        "renamed",
        "A step may have been renamed",
        "Runs wait because their steps no longer match the code",
        "Deploy the job with run.renamed(old, new) or run.removed(old) at its start. "
        "For one run, use `taskflow runs:rename-step` or `taskflow runs:forget-step`.",
        "/runs?state=suspended&kind=held",
    )
    yield from _by_job(
        db,
        state_is(SUSPENDED) & (runs.c.cause == Cause.HELD),
        "held",
        "A workflow is held",
        "Runs wait because they cannot go on as their earlier passes did",
        "Bring back the code or the key that they recorded with, and they resume. If a step's arguments have changed "
        "on purpose, say run.renamed(name, name) at the job's start. To run a step again, use "
        "`taskflow queue:retry ID --from STEP`.",
        "/runs?state=suspended&kind=held",
    )


def _stopped_undos(db: Session, *, any_suspended: bool) -> Iterator[Finding]:
    remedy = "Mend the cause, and retry the undo. If its work was done by hand, forget it, and the next one starts."
    stopped = "Undos have failed for good, and hold back the rest of their workflows' undos"
    title = "A workflow is not undone"
    page = "/runs?kind=undo&state="
    if failed := list(_by_job(db, ended_as(FAILED) & IS_AN_UNDO, "undo", title, stopped, remedy, page + FAILED)):
        yield from failed
    elif any_suspended:
        waiting = "Undos wait for a part of their workflow that has not ended, or behind an undo that was cancelled"
        remedy = "Cancel that part, or retry or forget that undo. The workflow's page lists both."
        yield from _by_job(db, state_is(SUSPENDED) & _HELD_UP, "undo", title, waiting, remedy, page + SUSPENDED)


def _held_keys(db: Session) -> Iterator[Finding]:
    what = "Runs have failed for good, and the later runs of their order keys wait behind them"
    remedy = "Mend the cause, and retry the run. To go on without it, forget it."
    title = "A failed run holds up its order key"
    return _by_job(db, ended_as(FAILED) & HOLDS_OTHERS, "order", title, what, remedy, "/limits")


def _by_job(
    db: Session, which: ColumnElement[bool], key: str, title: str, what: str, remedy: str, of_many: str
) -> Iterator[Finding]:
    """It leads to the run's page or, if there are several, to the page `of_many`."""
    job = unindexed(runs.c.job)  # or SQLite reads every run, to have them in this order
    by_job = select(job.label("job"), func.count(), func.max(runs.c.id)).where(which).group_by(job).order_by(job)
    if found := db.execute(by_job).all():
        counts, latest = {job: count for job, count, _ in found}, max(row[2] for row in found)
        cause = f"{what}: {worst_first(counts)}. In run {latest}: {_reason(db, latest)}."
        page = of_many if sum(counts.values()) > 1 else f"/runs/{latest}"
        yield Finding(key, title, cause, remedy, page, subjects=list(counts), flaps=True)


def _reason(db: Session, run_id: int) -> str:
    """Of an exception, only its class: its text may quote the arguments, and this goes out by mail."""
    return str(db.scalar(select(runs.c.reason).where(runs.c.id == run_id)) or "").rstrip(".")
