"""Deleting runs: those that make way or are forgotten, and history, so that the ledger does not grow without bound."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, delete, select
from sqlalchemy.orm import Session

from taskflow.database import reading, transaction, upsert
from taskflow.database.schema import among, db_now, later, metadata
from taskflow.ledger import starts
from taskflow.ledger.ancestry import IS_GATHERED, ended_parts, parts_of
from taskflow.ledger.endings import OUTCOMES, keep_endings
from taskflow.ledger.incident_tables import incidents
from taskflow.ledger.order import HOLDS_OTHERS
from taskflow.ledger.shared_limits import prune_postponements
from taskflow.ledger.tables import FAILED, forgotten, pruned_until, runs, state_is
from taskflow.ledger.tallies import prune_tallies, roll_up
from taskflow.ledger.undos import IS_BEING_UNDONE

BATCH = 2000
ROLL_UP_SECONDS = 60


def delete_runs(db: Session, which: ColumnElement[bool]) -> Sequence[Row[*tuple[Any, ...]]]:
    """Their ends still count in the tallies."""
    gone = delete(runs).where(keep_endings(db, which, to_delete=True))
    return db.execute(gone.returning(runs.c.id, runs.c.schedule, runs.c.slot, runs.c.last_slot)).all()


def delete_trees(db: Session, level: list[int]) -> None:
    """These runs, with their parts that have ended."""
    while level:
        parts = parts_of(db, level)
        delete_runs(db, among(runs.c.id, "ids", level))
        level = ended_parts(db, parts)


def prune_history(*, days: float, failed_days: int) -> int:
    """Delete the runs and incidents that ended long enough ago, each batch in a short transaction of its own."""
    roll_up(seconds=ROLL_UP_SECONDS)  # with the sync driver and cron, nothing else does
    deleted = 0
    # A part is kept for as long as its workflow, so a tree goes from its root down.
    while more := sum(_prune(state, failed_days if state == FAILED else days) for state in OUTCOMES):
        deleted += more
    _prune_starts()
    with transaction() as db:
        pruned = select(pruned_until.c.slot).where(pruned_until.c.schedule == forgotten.c.schedule).scalar_subquery()
        db.execute(delete(forgotten).where(forgotten.c.slot <= pruned))
        prune_postponements(db)
        db.execute(delete(incidents).where(incidents.c.ended_at < db_now(-failed_days * 86400)))
        prune_tallies(db)
    return deleted


def _prune_starts() -> None:
    """Admission does that only for the limits under which runs still come."""
    with reading() as db:
        limits = list(starts.limits_with_expired_starts(db))
    while limits:
        with transaction() as db:
            limits = limits if starts.sum_up(db, limits[0]) else limits[1:]


def _prune(state: str, days: float) -> int:
    old = select(runs.c.id).where(state_is(state), runs.c.finished_at < db_now(-days * 86400))
    old = old.where(~IS_GATHERED, ~IS_BEING_UNDONE, *([~HOLDS_OTHERS] if state == FAILED else []))
    with transaction() as db:
        ids = db.scalars(old.order_by(runs.c.finished_at).limit(BATCH).with_for_update(skip_locked=True)).all()
        prune_runs(db, ids)
    return len(ids)


def prune_runs(db: Session, ids: Sequence[int]) -> None:
    """Delete runs, and remember for each entry how far its record of slots is gone."""
    latest: dict[str, datetime] = {}
    for _, schedule, slot, last_slot in delete_runs(db, among(runs.c.id, "ids", ids)):
        if slot := last_slot or slot:
            latest[schedule] = max(slot, latest.get(schedule, slot))
    if latest:
        row = upsert(pruned_until)
        further = {"slot": later(row.excluded.slot, pruned_until.c.slot)}
        statement = row.on_conflict_do_update(index_elements=[pruned_until.c.schedule], set_=further)
        db.connection().execute(statement, [{"schedule": name, "slot": latest[name]} for name in sorted(latest)])


def last_pruned_slot(db: Session, entry: str) -> datetime | None:
    slot: datetime | None = db.scalar(select(pruned_until.c.slot).where(pruned_until.c.schedule == entry))
    return slot


def erase_runs_of(connection: Connection, request_id: str) -> None:
    """For the runs of tests, which must leave no trace in the tallies."""
    connection.execute(delete(runs).where(runs.c.request_id == request_id))


def erase_everything(connection: Connection) -> None:
    for table in reversed(metadata.sorted_tables):
        connection.execute(delete(table))
