"""What an operator does to a run: start, retry, cancel or forget it."""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any

from sqlalchemy import ColumnElement, Row, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from taskflow.base.errors import Refused
from taskflow.database import after_commit, upsert
from taskflow.history import get_run
from taskflow.hosting import settings
from taskflow.hosting.concealing import DIGEST_START
from taskflow.hosting.keys import key_of
from taskflow.jobs.cancelling import call_back, cancel_tree, locked_run
from taskflow.jobs.definition import known_jobs
from taskflow.ledger.ancestry import ancestors, parts_of
from taskflow.ledger.announcing import announce
from taskflow.ledger.backlog import any_run
from taskflow.ledger.cancelling import cancel_stale_hooks
from taskflow.ledger.endings import keep_endings
from taskflow.ledger.order import give_up_turn
from taskflow.ledger.retention import delete_trees
from taskflow.ledger.start_window import outwait_cancels
from taskflow.ledger.tables import CANCELLED, DONE, FAILED, IS_STOPPING, LIVE, QUEUED, SKIPPED, Cause, forgotten, runs
from taskflow.ledger.transitions import lock_run
from taskflow.ledger.undos import pass_over_undo
from taskflow.ledger.waking import end_delay, queue_afresh, wake_locked
from taskflow.ledger.workflow_tables import OPEN, steps
from taskflow.operations.step_control import forget_steps, refuse_a_part_that_was_acted_on, reopen_steps, steps_from

BY_AN_OPERATOR = "Cancelled by an operator."
#: A gather whose failures the workflow has not survived.
_FAILS_ITS_RUN = (OPEN & ~steps.c.allows_failures) | steps.c.to_blame
_FAILED_PART = runs.c.state.in_([FAILED, CANCELLED]) | (runs.c.cause == Cause.EXPIRED)


def start_now(db: Session, run_id: int) -> None:
    """End a queued run's delay, or its wait for the next try. Limits and pauses still hold for it."""
    locked_run(db, run_id, "started", QUEUED)
    if not (queued := end_delay(db, run_id)):
        raise Refused(f"Run {run_id} is due already. {get_run(db, run_id).reason}")
    announce(db, queued)


def retry(db: Session, run_id: int, *, ended_by: datetime | None = None) -> None:
    """Queue a failed or cancelled run again, with all its tries.

    A workflow keeps its steps, and the parts that it failed for are retried with it. Retrying a part resumes the
    workflows that failed for it. With `ended_by`, a later end is refused, so that a request sent twice acts once.
    """
    resumed = _failed_for(db, run_id)
    if ended_by and any_run(db, runs.c.id == run_id, runs.c.finished_at > ended_by):
        raise Refused(f"Run {run_id} has been retried already, and has ended again. It was not retried once more.")
    for run in (locked_run(db, each, "retried", FAILED, CANCELLED) for each in (*resumed, run_id)):
        if run.hook_of and db.scalar(select(runs.c.started_at).where(runs.c.id == run.hook_of, LIVE)):
            raise Refused(f"Run {run.id} is a hook of run {run.hook_of}, which has been retried.")
        if run.debounce_key:
            _refuse_stale_arguments(db, run)
        before = run.hook_of and run.step_id and get_run(db, run.id).blocked_by
        if before and any_run(db, runs.c.id == before, runs.c.state.not_in([DONE, SKIPPED])):
            raise Refused(f"Run {run.id} is an undo that follows run {before}, which is not done.")
    refuse_a_part_that_was_acted_on(db, [*resumed, run_id])
    try:
        with db.begin_nested():
            requeue(db, runs.c.id.in_([*resumed, run_id]))
    except IntegrityError:
        which = f"run {resumed[0]}, which it is a part of" if resumed else "it"
        raise Refused(f"Run {run_id} cannot be retried: another run holds the unique key or slot of {which}.") from None
    try:
        retry_parts(db, [run_id])
    except Refused as refusal:
        raise Refused(
            f"A part of run {run_id} cannot be retried, unless that run is retried --from a step. {refusal}"
        ) from None


def retry_from(db: Session, run_id: int, name: str, *, previewed: Sequence[int] | None = None) -> None:
    """Forget this step and all after it, and queue the run. With `previewed`, those must be the steps' ids."""
    _failed_for(db, run_id)  # for its locks, which come first
    dropped = steps_from(db, run_id, name)
    if previewed is not None and [each.id for each in dropped] != list(previewed):
        raise Refused(f"The steps of run {run_id} have changed since they were shown, so it was not retried.")
    forget_steps(db, run_id, dropped)
    if held := wake_locked(db, [run_id]):
        announce(db, held)
    else:
        retry(db, run_id)


def cancel(db: Session, run_id: int, reason: str = BY_AN_OPERATOR) -> str | None:
    """End a live run and its live parts. If one is running, its worker interrupts the job within a second.

    Returns what kept its `on_cancel` from doing its work.
    """
    problem = cancel_tree(db, run_id, reason)
    after_commit(db, outwait_cancels)
    return problem


def forget(db: Session, run_id: int) -> None:
    """Delete a failed or cancelled run, with its attempts, its steps and its parts that have ended."""
    run = locked_run(db, run_id, "forgotten", FAILED, CANCELLED)
    if any_run(db, runs.c.hook_of == run_id, LIVE):
        raise Refused(f"Run {run_id} cannot be forgotten until its hook has run.")
    if any_run(db, runs.c.id == run_id, IS_STOPPING):
        raise Refused(f"Run {run_id} cannot be forgotten until its thread has stopped.")
    if ancestors(db, run_id) and get_run(db, run.parent_id).state not in (DONE, SKIPPED):
        if give_up_turn(db, run_id):  # or the later runs of its order key would wait for as long as it is needed
            return
        raise Refused(f"Run {run_id} is a part of run {run.parent_id}, which still needs it.")
    if run.hook_of and run.step_id:
        pass_over_undo(db, run.hook_of, run_id, get_run(db, run_id).blocked_by)
    delete_trees(db, [run_id])
    if run.slot:
        slot = {"schedule": run.schedule, "slot": run.slot, "unstarted": run.attempt == 0}
        db.execute(upsert(forgotten).values(slot).on_conflict_do_nothing())


def requeue(db: Session, which: ColumnElement[bool]) -> list[int]:
    """The retry itself, of runs for which all has been checked. Returns their ids."""
    which = keep_endings(db, which)
    reopen_steps(db, db.scalars(select(runs.c.id).where(which)).all())
    queued = queue_afresh(db, which)
    if not (ids := [run.id for run in queued]):
        return []
    cancel_stale_hooks(db, ids, runs.c.step_id.is_(None) & runs.c.state.in_([QUEUED, FAILED]), "Run {} was retried")
    jobs = known_jobs()
    for run in queued:
        if (job := jobs.get(run.job)) and job.retry_callback:
            call_back(db, job, job.retry_callback, locked_run(db, run.id, "retried", QUEUED))
    announce(db, queued)
    return ids


def retry_parts(db: Session, level: list[int]) -> None:
    while level:
        with_its_parent = parts_of(db, level, OPEN) & (runs.c.cause == Cause.PARENT)
        level = requeue(db, with_its_parent) + requeue(db, parts_of(db, level, _FAILS_ITS_RUN) & _FAILED_PART)


def _refuse_stale_arguments(db: Session, run: Row[*tuple[Any, ...]]) -> None:
    newer = (runs.c.job == run.job) & (runs.c.id > run.id) & (LIVE | (runs.c.state == DONE))
    if any_run(db, newer, runs.c.debounce_key == run.debounce_key):
        raise Refused(f"Run {run.id} has stale arguments: a newer run with its debounce key is live or done.")
    if DIGEST_START in run.debounce_key and run.arguments:
        # Digests that two keys have made cannot be compared. A run's arguments show which key made its digest.
        digested = select(runs.c.arguments).where(newer, runs.c.debounce_key.contains(DIGEST_START))
        latest = db.scalar(digested.order_by(runs.c.id.desc()).limit(1))
        if latest and key_of(latest) != key_of(run.arguments):
            raise Refused(
                f"Run {run.id} may have stale arguments: its debounce key holds a secret, and cannot be compared with "
                f"those of the runs since {settings().variable('app_key')} was rotated. Dispatch it anew."
            )


def _failed_for(db: Session, run_id: int) -> list[int]:
    """The workflows that have failed for want of this part, from the root down."""
    line = [run_id, *ancestors(db, run_id)]
    for each in line[::-1]:  # the order in which a cancel locks them
        lock_run(db, each)
    resumed: list[int] = []
    for part, parent in pairwise(line):
        if (state := get_run(db, parent).state) == CANCELLED:
            raise Refused(f"Run {run_id} is a part of run {parent}, which was cancelled. Retry that one.")
        if state != FAILED or not any_run(db, runs.c.id == part, parts_of(db, [parent], _FAILS_ITS_RUN)):
            break
        resumed.insert(0, parent)
    return resumed
