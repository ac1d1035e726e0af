"""A workflow and its parts, and theirs."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, exists, select
from sqlalchemy.orm import Session

from taskflow.database.schema import among
from taskflow.ledger.tables import IS_STOPPING, LIVE, runs
from taskflow.ledger.workflow_tables import IS_UNDO, steps

#: True of a part for as long as its workflow is in the ledger.
IS_GATHERED = runs.c.step_id.is_not(None) & exists().where(steps.c.id == runs.c.step_id)


def ancestors(db: Session, run_id: int) -> list[int]:
    """The run that it is a part of, and then that one's, up to the root."""
    found: list[int] = []
    while parent := db.scalar(select(runs.c.parent_id).where(runs.c.id == run_id, IS_GATHERED)):
        found.append(run_id := parent)
    return found


def parts_of(db: Session, ids: Sequence[int], *of_steps: ColumnElement[bool]) -> ColumnElement[bool]:
    """True of these runs' parts."""
    gathering = db.scalars(select(steps.c.id).where(among(steps.c.run_id, "ids", ids), ~IS_UNDO, *of_steps)).all()
    return runs.c.step_id.is_not(None) & among(runs.c.step_id, "steps", gathering)


def ended_parts(db: Session, parts: ColumnElement[bool]) -> list[int]:
    """Locks those that nothing is at work on any more."""
    return list(db.scalars(select(runs.c.id).where(parts, ~LIVE, ~IS_STOPPING).with_for_update()))
