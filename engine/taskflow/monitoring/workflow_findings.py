"""The workflows that wait for a person: those that are held, and those whose undos have stopped."""

from collections.abc import Iterator

from sqlalchemy import ColumnElement, exists, func, select
from sqlalchemy.orm import Session

from taskflow.database.schema import db_now, unindexed
from taskflow.hosting.finding import Finding
from taskflow.ledger.tables import CANCELLED, FAILED, SUSPENDED, Cause, ended_as, runs, state_is
from taskflow.ledger.undos import IS_AN_UNDO

_before = runs.alias("before")
#: A first undo waits for its workflow's parts and threads, and any other for the undo before it.
PATIENCE_SECONDS = 600
_HELD_UP = (runs.c.cause == Cause.UNDO) & (
    (runs.c.blocked_by.is_(None) & (runs.c.created_at < db_now(-PATIENCE_SECONDS)))
    | exists().where(_before.c.id == runs.c.blocked_by, _before.c.state == CANCELLED)
)


def workflow_findings(db: Session) -> Iterator[Finding]:
    yield from _finding(
        db,
        state_is(SUSPENDED) & (runs.c.cause == Cause.RENAMED),
        "renamed",
        "A step may have been renamed",
        "Runs wait because their steps no longer match the code",
        "Deploy the job with run.renamed(old, new) or run.removed(old) at its start. "
        "For one run, use `taskflow runs:rename-step` or `taskflow runs:forget-step`.",
    )
    yield from _finding(
        db,
        state_is(SUSPENDED) & (runs.c.cause == Cause.HELD),
        "held",
        "A workflow is held",
        "Runs wait because they cannot go on as their earlier passes did",
        "Bring back the code or the key that they recorded with, and they resume. If a step's arguments have changed "
        "on purpose, say run.renamed(name, name) at the job's start. To run a step again, use "
        "`taskflow queue:retry ID --from STEP`.",
    )
    remedy = "Mend the cause, and retry the undo. If its work was done by hand, forget it, and the next one starts."
    stopped = "Undos have failed for good, and hold back the rest of their workflows' undos"
    title = "A workflow is not undone"
    if failed := list(_finding(db, ended_as(FAILED) & IS_AN_UNDO, "undo", title, stopped, remedy)):
        yield from failed
    else:
        waiting = "Undos wait for a part of their workflow that has not ended, or behind an undo that was cancelled"
        remedy = "Cancel that part, or retry or forget that undo. The workflow's page lists both."
        yield from _finding(db, state_is(SUSPENDED) & _HELD_UP, "undo", title, waiting, remedy)


def _finding(
    db: Session, which: ColumnElement[bool], key: str, title: str, what: str, remedy: str
) -> Iterator[Finding]:
    job = unindexed(runs.c.job)  # or SQLite reads every run, to have them in this order
    by_job = select(job.label("job"), func.count(), func.max(runs.c.id)).where(which).group_by(job).order_by(job)
    if found := db.execute(by_job).all():
        jobs, latest = ", ".join(f"{job} ({count:,})" for job, count, _ in found[:5]), max(row[2] for row in found)
        reason = db.scalar(select(runs.c.reason).where(runs.c.id == latest)) or ""
        cause = f"{what}: {jobs}. In run {latest}: {reason.rstrip('.')}."
        yield Finding(key, title, cause, remedy, f"/runs/{latest}", subjects=[row.job for row in found], flaps=True)
