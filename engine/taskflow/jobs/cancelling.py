"""Cancelling runs with their parts, for an operator or for a workflow that no longer waits for them."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from sqlalchemy import ColumnElement, Row, select
from sqlalchemy.orm import Session

from taskflow.base.errors import Refused
from taskflow.base.masking import masked
from taskflow.database import OUTAGES
from taskflow.database.commit_actions import BorrowedSession
from taskflow.database.schema import among
from taskflow.history import get_run, secrets_of
from taskflow.hosting.keys import unseal
from taskflow.jobs.arguments import Misfit
from taskflow.jobs.broker import broker
from taskflow.jobs.contexts import host_context
from taskflow.ledger.ancestry import parts_of
from taskflow.ledger.cancelling import cancel_waiting, save_callback_error
from taskflow.ledger.claims import CLAIM_COLUMNS, Claim, Ending, Outcome
from taskflow.ledger.outcomes import end_attempt
from taskflow.ledger.tables import CANCELLED, LIVE, LIVE_STATES, RUNNING, Cause, runs
from taskflow.ledger.transitions import end_unstarted
from taskflow.ledger.undos import queue_undos


def cancel_tree(db: Session, run_id: int, reason: str) -> str | None:
    """Returns what kept the run's `on_cancel` from doing its work."""
    problem = _cancel_one(db, run_id, reason)
    parts = _cancel_below(db, run_id, f"Run {run_id}, which it is a part of, was cancelled.")
    queue_undos(db, [*parts, run_id])
    return problem


def cancel_parts(db: Session, run_id: int, reason: str, *of_steps: ColumnElement[bool]) -> None:
    queue_undos(db, _cancel_below(db, run_id, reason, *of_steps))


def call_back(db: Session, job: Any, callback: Callable[..., Any], run: Row[*tuple[Any, ...]]) -> None:
    """Call a job's `on_cancel` or `on_retry`."""
    # The host keeps its own account of what has failed, and of what is to follow the commit.
    hosts_savepoint = db.transactions.atomic() if isinstance(db, BorrowedSession) else nullcontext()
    try:
        with host_context(), db.begin_nested(), hosts_savepoint:
            callback(db, unseal(run.arguments))
    except OUTAGES:
        raise
    except Exception as error:
        text = masked(str(error), secrets_of(db, run.id))
        if isinstance(error, Misfit):
            problem = f"The hook of {job.name} was not called for run {run.id}, whose arguments do not fit"
            raise Refused(f"{problem}: {text}") from None
        if isinstance(error, Refused):
            error.args = (text,)  # its class decides the exit code and the HTTP status
            raise
        raise Refused(f"The hook of {job.name} raised {type(error).__name__} for run {run.id}: {text}") from None


def locked_run(db: Session, run_id: int, verb: str, *states: str) -> Row[*tuple[Any, ...]]:
    get_run(db, run_id)
    columns = select(*CLAIM_COLUMNS, runs.c.state, runs.c.cause)
    run = db.execute(columns.where(runs.c.id == run_id).with_for_update()).first()
    if run is None or run.state not in states:
        state = run.state if run else "gone"
        raise Refused(f"Run {run_id} is {state}. Only a {' or '.join(states)} run can be {verb}.")
    return run


def _cancel_below(db: Session, run_id: int, reason: str, *of_steps: ColumnElement[bool]) -> list[int]:
    """Returns the runs that it has cancelled, each before its workflow."""
    level, cancelled = [run_id], list[int]()
    with_callbacks = {name for name, job in broker.actors.items() if getattr(job, "cancel_callback", None)}
    while level:
        live = select(runs.c.id, runs.c.job, runs.c.state).where(parts_of(db, level, *of_steps), LIVE)
        parts = db.execute(live.order_by(runs.c.id).with_for_update()).all()
        for part in (each for each in parts if each.state == RUNNING or each.job in with_callbacks):
            _cancel_one(db, part.id, reason, Cause.PARENT)
        level, of_steps = [each.id for each in parts], ()
        cancel_waiting(db, among(runs.c.id, "ids", level) & LIVE, reason, Cause.PARENT)
        cancelled += level
    return cancelled[::-1]


def _cancel_one(db: Session, run_id: int, reason: str, cause: Cause | None = None) -> str | None:
    run = locked_run(db, run_id, "cancelled", *LIVE_STATES)
    claim = Claim._make(run[: len(CLAIM_COLUMNS)])
    if run.state == RUNNING:
        end_attempt(db, claim, Outcome(Ending.CANCELLED, reason, cause=cause, still_running=True), undo=False)
    else:
        end_unstarted(db, claim, CANCELLED, reason, cause)
    job = broker.actors.get(run.job)
    if callback := getattr(job, "cancel_callback", None):
        try:
            call_back(db, job, callback, run)
        except Refused as error:  # whatever is wrong with it, a run can be cancelled
            save_callback_error(db, run_id, str(error))
            return str(error)
    return None
