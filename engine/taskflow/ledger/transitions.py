"""The fence, and the transitions of a run that has no outcome to store. Each is one guarded statement."""

import random
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Text, bindparam, cast, delete, false, select, update
from sqlalchemy.orm import Session

from taskflow.database.schema import among, db_now
from taskflow.ledger.backlog import TO_EXPIRE
from taskflow.ledger.claims import CLAIM_COLUMNS, Claim
from taskflow.ledger.requests import HOOK_FIELDS, Request, record
from taskflow.ledger.tables import ATTEMPT, RUNNING, SKIPPED, Cause, runs, state_guard, stopping
from taskflow.ledger.undos import queue_undos

#: A backoff is longer by up to this share, so that runs which failed together do not all come back together.
JITTER = 0.15
EXPIRY_BATCH = 200
#: From then on, a prefetched run shows its attempt.
STARTED: dict[str, Any] = {"attempt": ATTEMPT.element, "prefetched": false()}
_MARK_STOPPED = delete(stopping).where(stopping.c.run_id == bindparam("run"), stopping.c.token == bindparam("by"))
# Not the shared generator, which a job may seed.
_dice = random.SystemRandom()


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
        when = (
            f", {(each.expires_at - each.slot).total_seconds():,.10g} s after its slot"
            if each.slot and each.expires_at
            else ""
        )
        reason = f"It expired before {'its next attempt' if each.attempt else 'it'} could start{when}."
        end_unstarted(db, each, SKIPPED, reason, Cause.EXPIRED)
        if each.attempt:
            queue_undos(db, [each.run_id])
    return len(claims)


def mark_stopped(db: Session, stopped: Collection[tuple[int, int]]) -> None:
    """The threads of the attempts with these ids and tokens have stopped, so whatever waited for that may start."""
    if stopped:
        db.connection().execute(_MARK_STOPPED, [{"run": run_id, "by": token} for run_id, token in stopped])


def mark_under_way(db: Session, claim: Claim) -> None:
    """The entry's conditions and before hooks are behind this run, for all its later attempts."""
    db.execute(update(runs).where(fence(claim)).values(needs_entry=False))


def lock_run(db: Session, run_id: int) -> None:
    """Operators lock a run and then what it works on. Locking in the same order rules out a deadlock."""
    db.execute(select(runs.c.id).where(runs.c.id == run_id).with_for_update())


def record_hooks(db: Session, claim: Claim, state: str) -> None:
    record(db, hooks_due(claim, state))


def hooks_due(claim: Claim, state: str) -> list[Request]:
    if not claim.hooks:
        return []
    origin = {"hook_of": claim.run_id, "request_id": claim.request_id, "in_maintenance": claim.in_maintenance}
    inherited: dict[str, Any] = {"queue": claim.queue, "arguments": claim.arguments, "trace": claim.trace, **origin}
    due = [hook for hook in claim.hooks if state in hook["on"]]
    # A newer release may have stored more about a hook than this one knows of.
    own = [{name: hook[name] for name in HOOK_FIELDS if hook.get(name) is not None} for hook in due]
    return [Request(**inherited | fields) for fields in own]


def backoff_after(failures: int, waits: Sequence[float]) -> float:
    return waits[min(failures, len(waits)) - 1] * _dice.uniform(1, 1 + JITTER)


def fence(claim: Claim) -> ColumnElement[bool]:
    return owned(claim.run_id, claim.token)


def owned(run: int | ColumnElement[int], token: int | ColumnElement[int]) -> ColumnElement[bool]:
    """True of the run for as long as the claim with this token owns it."""
    return (runs.c.id == run) & (runs.c.token == token) & state_guard(RUNNING)


def fence_name(claim: Claim) -> str:
    return f"{claim.run_id}/{claim.token}"


def fences(claims: Sequence[Claim]) -> dict[str, Any]:
    """The parameters of `FENCED`."""
    return {"ids": [claim.run_id for claim in claims], "fences": list(map(fence_name, claims))}


FENCE_NAME = cast(runs.c.id, Text) + "/" + cast(runs.c.token, Text)
#: `fence` for many claims.
FENCED = among(runs.c.id, "ids") & among(FENCE_NAME, "fences") & state_guard(RUNNING)
