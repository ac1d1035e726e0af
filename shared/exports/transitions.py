"""The changes of an export's status. Each returns whether it applied."""

from typing import Any

from sqlalchemy import ColumnElement, exists, update
from sqlalchemy.orm import Session

from shared.exports.tables import DONE, FAILED, IS_PENDING, PENDING, Export
from taskflow import clock
from taskflow.history import run_rows

IS_LIVE = run_rows.c.finished_at.is_(None)
HAS_LIVE_RUN = exists().where(run_rows.c.id == Export.run_id, IS_LIVE)


def mark_done(db: Session, export_id: int, file: str, rows: int, *, needs_admin: bool) -> bool:
    done = {"status": DONE, "file": file, "rows": rows, "error": None, "stuck": False, "finished_at": clock.now()}
    return _change(db, export_id, Export.status != DONE, done | {"needs_admin": needs_admin})


def mark_failed(db: Session, export_id: int, cause: str, *, stuck: bool = False) -> bool:
    """Not if its run has been retried meanwhile."""
    failed = {"status": FAILED, "error": cause, "stuck": stuck, "finished_at": clock.now()}
    return _change(db, export_id, IS_PENDING & ~HAS_LIVE_RUN, failed)


def mark_withdrawn(db: Session, export_id: int) -> bool:
    """Its owner is deleting it, and needs no mail to say that it has failed."""
    withdrawn = {"status": FAILED, "error": "The export is being deleted.", "finished_at": clock.now()}
    return _change(db, export_id, IS_PENDING, withdrawn)


def mark_pending(db: Session, export_id: int) -> bool:
    pending = {"status": PENDING, "error": None, "stuck": False, "finished_at": None}
    return _change(db, export_id, Export.status != DONE, pending)


def _change(db: Session, export_id: int, guard: ColumnElement[bool], values: dict[str, Any]) -> bool:
    statement = update(Export).where(Export.id == export_id, guard).values(values).returning(Export.id)
    return db.connection().scalar(statement) is not None
