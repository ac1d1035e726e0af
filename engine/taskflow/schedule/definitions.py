"""Keeping the stored entries and their cursors in step with the beats' definitions, and with the clock.

Old and new beats can overlap in a deploy.
"""

import logging
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session

from taskflow.clock import iso
from taskflow.database import lock, reading, transaction, upsert
from taskflow.ledger.leases import BEAT, live_processes
from taskflow.ledger.retention import delete_runs
from taskflow.ledger.series import Series, set_series
from taskflow.ledger.tables import QUEUED, SKIPPED, pruned_until, runs, state_is
from taskflow.schedule import schedule_clock
from taskflow.schedule.decisions import HICCUP
from taskflow.schedule.entry import Entry
from taskflow.schedule.planner import MAX_ENTRIES, EntryRow, lock_entries, plan_rows
from taskflow.schedule.tables import entries
from taskflow.schedule.timing import stored_timing

log = logging.getLogger(__name__)
FORGET_AFTER = timedelta(hours=1)


def store_definitions(defined: Mapping[str, Entry], owner: str, now: datetime, *, overrule: bool) -> None:
    """A beat overrules the stored definitions once, at start. Later it takes only what no living beat owns."""
    with reading() as db:
        stored = {row.name: row.owner for row in db.execute(select(entries.c.name, entries.c.owner))}
        respected = set() if overrule else {owner, *(beat.id for beat in live_processes(db, BEAT))}
    names = sorted(name for name in defined if stored.get(name) not in respected)
    for start in range(0, len(names), MAX_ENTRIES):
        with transaction() as db:
            lock(db, "definitions")
            _store(db, [defined[name] for name in names[start : start + MAX_ENTRIES]], owner, now)


def forget_removed(defined: Mapping[str, Entry], owner: str, now: datetime) -> None:
    """Drop the cursors of entries that have left the code, so that one which comes back starts from then."""
    with reading() as db:
        others = [beat.id for beat in live_processes(db, BEAT) if beat.id != owner]
        unowned = entries.c.owner.is_(None) | entries.c.owner.not_in(others)
        abandoned = entries.c.command.is_(None) & (entries.c.next_slot < now - FORGET_AFTER) & unowned
        names = [name for name in db.scalars(select(entries.c.name).where(abandoned)) if name not in defined]
    if names:
        with transaction() as db:
            db.execute(delete(entries).where(entries.c.name.in_(names[:MAX_ENTRIES]), abandoned))


def unknown_to_the_beats(db: Session, defined: Mapping[str, Entry]) -> list[str]:
    """The entries that no beat has stored with the times that this process has for them."""
    stored = dict(db.execute(select(entries.c.name, entries.c.timing)).all())
    return [name for name, entry in defined.items() if stored.get(name) != entry.timing.stored]


def insert_missing(db: Session, new: Sequence[Entry], now: datetime, **columns: Any) -> int:
    """A new entry starts from now. Returns how many were new."""
    if not new:
        return 0
    rows = [{"name": entry.name, **_starting(entry, now), **columns} for entry in new]
    return len(db.connection().execute(upsert(entries).on_conflict_do_nothing().returning(entries.c.name), rows).all())


def plan_owed(db: Session, entry: Entry, now: datetime) -> None:
    """Plan all that is due under the entry's stored times, before those change."""
    due = (entries.c.name == entry.name) & (entries.c.next_slot <= now)
    while plan_rows(db, lock_entries(db, due, wait=True), lambda _: entry, now).unfinished:
        pass


def change_times(db: Session, entry: Entry, start: datetime) -> None:
    db.execute(update(entries).where(entries.c.name == entry.name).values(_starting(entry, start)))


def _store(db: Session, mine: Sequence[Entry], owner: str, now: datetime) -> None:
    by_name = {entry.name: entry for entry in mine}
    rows = lock_entries(db, entries.c.name.in_(by_name), wait=True)
    known = {row.name for row in rows}
    insert_missing(db, [entry for entry in mine if entry.name not in known], now)
    for row in rows:
        entry = by_name[row.name]
        if entry.timing.stored != row.timing:
            plan_owed(db, entry, now)
            change_times(db, entry, max(now, row.planned_until))
    db.execute(update(entries).where(entries.c.name.in_(by_name)).values(owner=owner, command=None))


def _starting(entry: Entry, now: datetime) -> dict[str, Any]:
    cursor = {"since": now, "planned_until": now, "next_slot": entry.timing.next_slot(now), "last_skip": None}
    return {"timing": entry.timing.stored, **cursor}


def rewind_cursors() -> None:
    """Take back those that a clock which was ahead has moved into the future. A slot that has run keeps its run."""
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
