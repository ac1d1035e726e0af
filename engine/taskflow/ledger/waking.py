"""Queueing runs again. Whoever asks to wake one looks at what has committed, so there is no wake-up to lose."""

from typing import Any

from sqlalchemy import ColumnElement, ScalarSelect, case, false, literal_column, select, update
from sqlalchemy.orm import Session

from taskflow.database import reading, transaction
from taskflow.database.schema import among, db_now, unindexed
from taskflow.ledger.announcing import Queued
from taskflow.ledger.backlog import DUE
from taskflow.ledger.tables import (
    DONE,
    FAILED,
    LIVE_STATES,
    QUEUED,
    SKIPPED,
    SUSPENDED,
    Cause,
    runs,
    state_guard,
    state_is,
    stopping,
)
from taskflow.ledger.workflow_tables import AWAITED, steps

BATCH = 500
_part = runs.alias("part")


def last_live_part(step_id: ColumnElement[Any] | int) -> ScalarSelect[int]:
    """From the back of the index, since parts mostly end in order and leave their dead entries at its front."""
    live = select(_part.c.id).where(_part.c.step_id == step_id, _part.c.finished_at.is_(None))
    return live.order_by(_part.c.id.desc()).limit(1).correlate_except(_part).scalar_subquery()


def _none(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    """Not NOT EXISTS, which the planner may answer by hashing a whole table."""
    return select(literal_column("1")).where(*conditions).limit(1).correlate(runs).scalar_subquery().is_(None)


TIME_IS_UP = runs.c.gathering.is_(None) & DUE
_IS_OVER = (steps.c.until <= db_now()) | (steps.c.until.is_(None) & last_live_part(steps.c.id).is_(None))
_A_STEP_IS_OVER = last_live_part(runs.c.gathering).is_(None) | ~_none(steps.c.run_id == runs.c.id, AWAITED, _IS_OVER)

_its_part, _undo, _stopped = runs.alias("its_part"), runs.alias("undo"), runs.alias("stopped")
_UNDO_IS_UNFINISHED = _undo.c.state.not_in([DONE, SKIPPED])
_ITS_PART = (_its_part.c.parent_id == runs.c.hook_of) & _its_part.c.step_id.is_not(None)
_STILL_AT_WORK = (_stopped.c.id == runs.c.hook_of) | (_stopped.c.cause == Cause.PARENT.value)
#: An undo follows the one before it, and all that its workflow had set going. CASE keeps the cheap questions first.
ITS_TURN_TO_UNDO = case(
    (unindexed(runs.c.cause).is_distinct_from(Cause.UNDO.value), false()),
    (~_none(_undo.c.id == runs.c.blocked_by, _UNDO_IS_UNFINISHED), false()),
    else_=_none(_ITS_PART, _its_part.c.state.in_(LIVE_STATES))
    & _none(_ITS_PART, _undo.c.hook_of == _its_part.c.id, _undo.c.step_id.is_not(None), _UNDO_IS_UNFINISHED)
    & _none(_stopped.c.id == stopping.c.run_id, stopping.c.since <= runs.c.created_at, _STILL_AT_WORK),
)
#: Of a run that waits for other runs. A waiting undo counts as gathering its own step.
OTHERS_HAVE_ENDED = runs.c.gathering.is_not(None) & (_A_STEP_IS_OVER | ITS_TURN_TO_UNDO)
WAIT_IS_OVER = TIME_IS_UP | OTHERS_HAVE_ENDED


def wake(which: ColumnElement[bool]) -> Queued:
    """Queue a batch of these suspended runs again, for the caller to announce."""
    return _wake(state_is(SUSPENDED) & which)


def _wake(which: ColumnElement[bool]) -> Queued:
    with reading() as db:
        found = dict(db.execute(select(runs.c.id, runs.c.attempt).where(which).limit(BATCH)).all())
    if not found:
        return []
    with transaction() as db:
        free = select(runs.c.id, runs.c.attempt).where(among(runs.c.id, "ids", list(found)), state_guard(SUSPENDED))
        # With another attempt, someone else has woken it, and it waits for something new.
        ids = [id for id, attempt in db.execute(free.with_for_update(skip_locked=True)) if found[id] == attempt]
        return wake_locked(db, ids)


def wake_after(ids: list[int]) -> Queued:
    """Those of these runs whose wait is over. Ask when one has suspended, or a part of it has ended."""
    is_over = TIME_IS_UP | (runs.c.gathering.is_not(None) & _A_STEP_IS_OVER)
    return _wake(among(runs.c.id, "ids", ids) & state_guard(SUSPENDED) & is_over)


def wake_undos(of: list[int]) -> Queued:
    """The undos of these workflows whose turn it is. Ask when one of their undos has ended."""
    theirs = runs.c.hook_of.is_not(None) & among(runs.c.hook_of, "ids", of)
    return _wake(theirs & state_guard(SUSPENDED) & ITS_TURN_TO_UNDO)


def wake_locked(db: Session, ids: list[int]) -> Queued:
    return _queue_again(db, among(runs.c.id, "ids", ids) & state_guard(SUSPENDED), reason=None, cause=None)


def end_delay(db: Session, run_id: int) -> Queued:
    """Of a queued run that the caller has locked. Nothing is returned if it was due already."""
    return _queue_again(db, (runs.c.id == run_id) & ~DUE)


def queue_afresh(db: Session, which: ColumnElement[bool]) -> Queued:
    """Give runs that have ended all their tries again. `which` comes from `keep_endings`."""
    # One that was cancelled has given up its turn.
    cleared = {"suspect": False, "quarantined": False, "has_turn": runs.c.has_turn & state_is(FAILED)}
    return _queue_again(db, which, failures=0, finished_at=None, expires_at=None, cause=None, **cleared)


def _queue_again(db: Session, which: ColumnElement[bool], **values: Any) -> Queued:
    again = (
        update(runs)
        .where(which)
        .values(state=QUEUED, run_at=db_now(), gathering=None, awaits_limit=runs.c.gate.is_not(None), **values)
        .returning(runs.c.id, runs.c.queue, runs.c.run_at, runs.c.priority)
        .returning(runs.c.run_at.label("created_at"), runs.c.awaits_limit, runs.c.job)
    )
    return list(db.execute(again))
