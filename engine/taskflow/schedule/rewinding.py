"""Rewinding cursors that are in the future, because a clock was ahead when they were moved."""

import logging
from datetime import datetime

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from taskflow.clock import iso
from taskflow.database import reading, transaction
from taskflow.ledger.retention import delete_runs
from taskflow.ledger.series import Series, set_series
from taskflow.ledger.tables import QUEUED, SKIPPED, pruned_until, runs, state_is
from taskflow.schedule import schedule_clock
from taskflow.schedule.decisions import HICCUP
from taskflow.schedule.planner import MAX_ENTRIES, EntryRow, lock_entries
from taskflow.schedule.tables import entries
from taskflow.schedule.timing import stored_timing

log = logging.getLogger(__name__)


def rewind_cursors() -> None:
    """Have the slots that are still to come planned again when they do. One that has run keeps its run."""
    with reading() as db:
        latest = db.scalar(select(func.max(entries.c.planned_until)))
        # Read second, so that a cursor which another beat has just moved is not ahead of it.
        if latest is None or latest <= schedule_clock.now(db) + HICCUP:
            return
    with transaction() as db:
        ahead = (
            select(entries.c.name).where(entries.c.planned_until > schedule_clock.now(db) + HICCUP).limit(MAX_ENTRIES)
        )
        rows = lock_entries(db, entries.c.name.in_(ahead), wait=False)
        now = schedule_clock.now(db)
        for row in rows:
            if row.planned_until > now + HICCUP:
                _rewind(db, row, now)


def _rewind(db: Session, row: EntryRow, now: datetime) -> None:
    timing, mine = stored_timing(row.timing), runs.c.schedule == row.name
    early = mine & (func.coalesce(runs.c.last_slot, runs.c.slot) > now)
    # Back to when the clock went wrong, if the ledger knows, so that the slots since then are caught up.
    point = min(now, db.scalar(select(func.min(runs.c.finished_at)).where(early, state_is(SKIPPED))) or now)
    skips = select(runs.c.id, runs.c.slot).where(mine, state_is(SKIPPED), runs.c.last_slot > point)
    for run_id, first in db.execute(skips).all():
        if real := list(timing.slots_within(first, point)):
            set_series(db, run_id, Series(first, real[-1], len(real)))
        else:
            delete_runs(db, runs.c.id == run_id)
    delete_runs(db, early & state_is(QUEUED) & (runs.c.attempt == 0))
    db.execute(
        update(pruned_until).where(pruned_until.c.schedule == row.name, pruned_until.c.slot > now).values(slot=now)
    )
    cursor = {"planned_until": point, "next_slot": timing.next_slot(point), "since": min(row.since, point)}
    db.execute(update(entries).where(entries.c.name == row.name).values(**cursor, last_skip=None))
    log.warning("Entry %s was planned until %s by a wrong clock, and goes back.", row.name, iso(row.planned_until))
