"""Cancelling runs that no attempt is at work on, any number in one statement."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Text, cast, update
from sqlalchemy.orm import Session

from taskflow.database.schema import among, db_now
from taskflow.hosting.keys import seal
from taskflow.ledger.endings import keep_endings
from taskflow.ledger.tables import CANCELLED, Cause, runs


def cancel_waiting(
    db: Session, which: ColumnElement[bool], reason: str | ColumnElement[str], cause: Cause | None = None
) -> None:
    """The caller has locked them, and queues whatever hooks and undos they owe."""
    ended = {"state": CANCELLED, "reason": reason, "cause": cause, "error": None, "finished_at": db_now()}
    db.execute(update(runs).where(which).values(ended))


def cancel_stale_hooks(db: Session, ids: Sequence[int], which: ColumnElement[bool], because: str) -> None:
    """They would report an end of these runs that no longer stands. In `because`, {} is the run's id."""
    before, after = f"{because}, so this hook no longer applies.".split("{}")
    hooks = runs.c.hook_of.is_not(None) & among(runs.c.hook_of, "ids", ids) & which
    cancel_waiting(db, keep_endings(db, hooks), before + cast(runs.c.hook_of, Text) + after)


def save_callback_error(db: Session, run_id: int, error: str) -> None:
    """For a run that was cancelled although its `on_cancel` raised."""
    db.execute(update(runs).where(runs.c.id == run_id).values(error=seal(error)))
