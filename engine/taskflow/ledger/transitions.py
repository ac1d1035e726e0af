"""The transitions of a run that has been recorded: each is one guarded statement."""

import json
import random
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Float, Text, case, cast, delete, exists, false, insert, literal, select, update
from sqlalchemy.orm import Session

from taskflow.database import upsert
from taskflow.database.schema import Instant, among, db_now, later, look_up
from taskflow.hosting.keys import seal
from taskflow.hosting.logs import printable
from taskflow.ledger.backlog import TO_EXPIRE
from taskflow.ledger.claims import CLAIM_COLUMNS, Claim, Ending, Outcome, Report, Timing
from taskflow.ledger.requests import HOOK_FIELDS, Request, record
from taskflow.ledger.tables import (
    ATTEMPT,
    CANCELLED,
    DONE,
    FAILED,
    LIVE_STATES,
    QUEUED,
    RUNNING,
    SKIPPED,
    SUSPENDED,
    Cause,
    attempts,
    leases,
    runs,
    state_guard,
    stopping,
)
from taskflow.ledger.undos import queue_undos
from taskflow.ledger.workflow_tables import OPEN, signals, steps

MAX_REASON = 1000
#: A backoff is longer by up to this share, so that runs which failed together do not all come back together.
JITTER = 0.15
EXPIRY_BATCH = 200
#: From then on, a prefetched run shows its attempt.
STARTED: dict[str, Any] = {"attempt": ATTEMPT.element, "prefetched": false()}
# Not the shared generator, which a job may seed.
_dice = random.SystemRandom()


def end_attempt(
    db: Session, claim: Claim, outcome: Outcome, timing: Timing | None = None, *, undo: bool = True
) -> str | None:
    """Store an outcome and return the run's new state. None means that the attempt was over already.

    Without `undo`, the caller queues the run's undos, in one line with those of its parts.
    """
    state, end = _state_after(claim, outcome.ending), _true_end(timing.end) if timing else db_now()
    values: dict[str, Any] = {
        "state": state,
        **STARTED,
        "trace": claim.trace,
        "failures": claim.failures + (outcome.ending in (Ending.FAILED, Ending.PERMANENT, Ending.LOST)),
        **_told(outcome),
        **(outcome.report.columns() if outcome.report else {}),
        **({"started_at": _true_start(timing.start)} if timing else {}),
        **(_waiting_again(claim, outcome) if state in LIVE_STATES else {"finished_at": end}),
    }
    if (ended_at := db.scalar(update(runs).where(fence(claim)).values(values).returning(end))) is None:
        return None
    if outcome.failed_step:
        _keep_failed_step(db, claim, outcome.failed_step.row(stands=True))
    if outcome.wait.signals:
        # Only now that the row is locked: a sender that locked it first found the run running, and woke nothing.
        sent = exists().where(signals.c.run_id == claim.run_id, signals.c.name.in_(outcome.wait.signals))
        db.execute(update(runs).where(runs.c.id == claim.run_id, sent).values(run_at=db_now(), gathering=None))
    # A workflow may suspend thousands of times, and its steps say why.
    if state != DONE and (state != SUSPENDED or (outcome.report and outcome.report.output)):
        _keep_attempt(db, claim, outcome, ended_at)
    if outcome.still_running:
        _mark_stopping(db, claim)
    record_hooks(db, claim, state)
    if undo and state in (FAILED, CANCELLED):
        queue_undos(db, [claim.run_id])
    return state


def finish_all(db: Session, results: Sequence[tuple[Claim, Timing, str | None]]) -> set[tuple[int, int]]:
    """Mark runs done that have only a result to store, in one statement. Returns each id and token that was."""
    named = [(fence_name(claim), timing, result) for claim, timing, result in results]
    given = {
        "ids": [claim.run_id for claim, _, _ in results],
        # Whole microseconds, which take a fraction of the time to write that a float does.
        "starts": json.dumps({name: int(timing.start * 1e6) for name, timing, _ in named}),
        "ends": json.dumps({name: int(timing.end * 1e6) for name, timing, _ in named}),
        "results": json.dumps({name: seal(result) for name, _, result in named if result}),
    }
    return set(map(tuple, db.connection().execute(_FINISH_ALL, given).all()))


def end_unstarted(db: Session, claim: Claim, state: str, reason: str, cause: Cause | None = None) -> None:
    """End a run that is waiting, and that the caller has locked."""
    ended = {"state": state, "reason": reason, "cause": cause, "error": None, "finished_at": db_now()}
    db.execute(update(runs).where(runs.c.id == claim.run_id).values(ended))
    record_hooks(db, claim, state)


def expire(db: Session, *only: ColumnElement[bool]) -> int:
    """Skip a batch of the runs whose time to start has passed."""
    late = select(*CLAIM_COLUMNS).where(TO_EXPIRE, *only).limit(EXPIRY_BATCH)
    claims = list(map(Claim._make, db.execute(late.with_for_update(skip_locked=True))))
    for each in claims:
        reason = f"It expired before {'its next attempt' if each.attempt else 'it'} could start."
        end_unstarted(db, each, SKIPPED, reason, Cause.EXPIRED)
        if each.attempt:
            queue_undos(db, [each.run_id])
    return len(claims)


def mark_stopped(db: Session, run_id: int, token: int) -> None:
    """The attempt's thread has stopped, so whatever waited for that may start."""
    db.execute(delete(stopping).where(stopping.c.run_id == run_id, stopping.c.token == token))


def mark_under_way(db: Session, claim: Claim) -> None:
    """The entry's conditions and before hooks are behind this run, for all its later attempts."""
    db.execute(update(runs).where(fence(claim)).values(needs_entry=False))


def lock_run(db: Session, run_id: int) -> None:
    """Operators lock a run and then what it works on. Locking in the same order rules out a deadlock."""
    db.execute(select(runs.c.id).where(runs.c.id == run_id).with_for_update())


def save_report(db: Session, claim: Claim, report: Report, *, interim: bool = False) -> None:
    """A job may go on printing after it has committed its finish, or until a cancel reaches it.

    An interim report neither waits for a locked row, nor overwrites the final one.
    """
    states = [RUNNING] if interim else [DONE, CANCELLED]
    mine = select(runs.c.id).where(runs.c.id == claim.run_id, runs.c.token == claim.token)
    row = mine.where(runs.c.state.in_(states)).with_for_update(skip_locked=interim)
    db.execute(update(runs).where(runs.c.id == row.correlate(None).scalar_subquery()).values(report.columns()))


def save_result(db: Session, claim: Claim, outcome: Outcome) -> None:
    """The function of a run that `completing()` has finished has now returned, or never will."""
    if outcome.ending is not Ending.DONE:
        why = ": ".join(filter(None, (outcome.reason, outcome.error)))
        outcome = Outcome(Ending.DONE, "It completed, but returned no result", why, cause=Cause.NO_RESULT)
    mine = (runs.c.id == claim.run_id) & (runs.c.token == claim.token)
    db.execute(update(runs).where(mine, runs.c.awaits_result).values(_told(outcome)))


def record_hooks(db: Session, claim: Claim, state: str) -> None:
    origin = {"hook_of": claim.run_id, "request_id": claim.request_id, "in_maintenance": claim.in_maintenance}
    inherited: dict[str, Any] = {"queue": claim.queue, "arguments": claim.arguments, "trace": claim.trace, **origin}
    due = [hook for hook in claim.hooks or () if state in hook["on"]]
    # A newer release may have stored more about a hook than this one knows of.
    own = [{name: hook[name] for name in HOOK_FIELDS if hook.get(name) is not None} for hook in due]
    record(db, [Request(**inherited | fields) for fields in own])


def backoff_after(failures: int, waits: Sequence[float]) -> float:
    return waits[min(failures, len(waits)) - 1] * _dice.uniform(1, 1 + JITTER)


def fence(claim: Claim) -> ColumnElement[bool]:
    return owned(claim.run_id, claim.token)


def owned(run: int | ColumnElement[int], token: int | ColumnElement[int]) -> ColumnElement[bool]:
    """True of the run for as long as the claim with this token owns it."""
    return (runs.c.id == run) & (runs.c.token == token) & state_guard(RUNNING)


def fence_name(claim: Claim) -> str:
    return f"{claim.run_id}/{claim.token}"


def _true_start(offset: float | ColumnElement[Any]) -> ColumnElement[Any]:
    """A prefetched run bears the time of its claim until now."""
    return case((runs.c.prefetched, db_now(offset)), else_=runs.c.started_at)


def _true_end(offset: float | ColumnElement[Any]) -> ColumnElement[Any]:
    """The offset is by the worker's clock, which goes on when a test has stopped the database's."""
    return later(runs.c.started_at, db_now(offset))


FENCE_NAME = cast(runs.c.id, Text) + "/" + cast(runs.c.token, Text)
_START, _END = (cast(look_up(FENCE_NAME, each), Float) / 1e6 for each in ("starts", "ends"))
_FINISH_ALL = (
    update(runs)
    .where(among(runs.c.id, "ids"), state_guard(RUNNING), _START.is_not(None))
    .values(state=DONE, **STARTED, result=look_up(FENCE_NAME, "results"))
    .values(started_at=_true_start(_START), finished_at=_true_end(_END))
    .returning(runs.c.id, runs.c.token)
)


def _state_after(claim: Claim, ending: Ending) -> str:
    if ending in (Ending.FAILED, Ending.LOST):
        return FAILED if claim.last_try else QUEUED
    return {
        Ending.DONE: DONE,
        Ending.PERMANENT: FAILED,
        Ending.HANDED_BACK: QUEUED,
        Ending.SUSPENDED: SUSPENDED,
        Ending.SKIPPED: SKIPPED,
        Ending.CANCELLED: CANCELLED,
    }[ending]


def _told(outcome: Outcome) -> dict[str, Any]:
    return {
        "reason": outcome.reason and printable(outcome.reason)[:MAX_REASON],
        "cause": outcome.cause,
        "awaits_result": outcome.awaits_result,
        "error": outcome.error and seal(outcome.error[:MAX_REASON]),
        "result": outcome.result and seal(outcome.result),
    }


def _waiting_again(claim: Claim, outcome: Outcome) -> dict[str, Any]:
    # A job that has returned or raised did not kill its worker this time, and is no longer suspected.
    cut_short = outcome.ending is Ending.HANDED_BACK and not outcome.delay
    suspect = outcome.suspect or (claim.suspect and cut_short)
    values: dict[str, Any] = {"suspect": suspect, "quarantined": suspect and (outcome.quarantined or claim.quarantined)}
    if not outcome.unstarted:  # which has not used the place that it was admitted to
        values["awaits_limit"] = runs.c.gate.is_not(None)
    if outcome.ending is Ending.FAILED:
        values["run_at"] = db_now(backoff_after(claim.failures + 1, claim.backoff))
    elif outcome.ending is Ending.SUSPENDED:
        wakes = outcome.wait.until or db_now(outcome.delay)
        values |= {"run_at": wakes, "gathering": outcome.wait.gathering, "expires_at": None}
    elif outcome.delay:
        values["run_at"] = db_now(outcome.delay)
    # Otherwise the run did nothing wrong, and keeps its place in the queue.
    return values


def _keep_failed_step(db: Session, claim: Claim, columns: dict[str, Any]) -> None:
    """Unless its function has returned in the last moment."""
    row = upsert(steps).values(run_id=claim.run_id, **columns)
    db.execute(row.on_conflict_do_update(index_elements=["run_id", "name"], set_=columns, where=OPEN))


def _keep_attempt(db: Session, claim: Claim, outcome: Outcome, ended_at: datetime) -> None:
    copied = [runs.c[name] for name in ("attempt", "worker", "reason", "cause", "error", "output", "started_at")]
    traceback = literal(outcome.traceback and seal(outcome.traceback), Text)
    row = select(runs.c.id, literal(outcome.ending.value), traceback, literal(ended_at, Instant), *copied)
    names = ["run_id", "ending", "traceback", "finished_at", *(column.name for column in copied)]
    db.execute(insert(attempts).from_select(names, row.where(runs.c.id == claim.run_id)))


def _mark_stopping(db: Session, claim: Claim) -> None:
    row = select(runs.c.id, runs.c.token, leases.c.id, db_now()).join_from(runs, leases, leases.c.id == runs.c.worker)
    # The lock keeps the lease from being deleted between this read and the check of the foreign key.
    mine = row.where(runs.c.id == claim.run_id).with_for_update(read=True, key_share=True, of=leases)
    db.execute(insert(stopping).from_select(["run_id", "token", "worker", "since"], mine))
