"""Exports that will never finish, or that have waited too long."""

from datetime import timedelta

from sqlalchemy import ColumnElement, exists, select
from sqlalchemy.orm import Session

from shared.exports.tables import IS_PENDING, IS_STUCK, Export
from shared.exports.transitions import HAS_LIVE_RUN, IS_LIVE
from taskflow.database.schema import db_now
from taskflow.history import run_rows

STUCK_AFTER = timedelta(hours=1)
BATCH = 500

#: A live failure hook is about to give the real cause.
ORPHANED = IS_PENDING & ~HAS_LIVE_RUN & ~exists().where(run_rows.c.hook_of == Export.run_id, IS_LIVE)


def waiting_too_long() -> ColumnElement[bool]:
    long_ago = db_now(-STUCK_AFTER.total_seconds())
    waits = (run_rows.c.id == Export.run_id) & (run_rows.c.state == "queued") & (run_rows.c.run_at < long_ago)
    return IS_PENDING & exists().where(waits)


def find_orphans(db: Session, after: int) -> list[tuple[int, str]]:
    """A batch of the pending exports that no run will finish, each with the cause."""
    query = select(Export.id, select(run_rows.c.state).where(run_rows.c.id == Export.run_id).scalar_subquery())
    found = db.execute(query.where(ORPHANED, Export.id > after).order_by(Export.id).limit(BATCH))
    return [(export_id, _cause(state)) for export_id, state in found]


def list_for_operators(db: Session, *, before: int | None, limit: int) -> tuple[list[Export], list[Export]]:
    """The exports that are stuck, and a page of the others. Both are newest first."""
    stuck: list[Export] = []
    for condition in (IS_STUCK, ORPHANED | waiting_too_long()):
        stuck += db.scalars(select(Export).where(condition).order_by(Export.id.desc()).limit(limit))
    others = select(Export).where(Export.id.not_in([each.id for each in stuck])).order_by(Export.id.desc())
    return stuck, list(db.scalars((others.where(Export.id < before) if before else others).limit(limit)))


def _cause(run_state: str | None) -> str:
    what = f"its run ended as {run_state}" if run_state else "it has no run"
    return f"The export was stuck: {what}, so nothing would have finished it."
