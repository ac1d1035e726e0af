"""Slots that did not run. A series of like skips is one row of the ledger, however long it grows."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any

from sqlalchemy import Row, func, select, update
from sqlalchemy.orm import Session

from taskflow.database.schema import among
from taskflow.jobs.definition import known_jobs
from taskflow.ledger.retention import delete_runs
from taskflow.ledger.series import Series, extend_series, give_up_slots, insert_series, set_series, split_series
from taskflow.ledger.tables import SKIPPED, TAKES_NO_SLOT, runs
from taskflow.schedule.decisions import Pass
from taskflow.schedule.entry import CALL_JOB, Entry
from taskflow.schedule.tables import entries


@dataclass(frozen=True)
class Skips:
    entry: Entry
    series: Series
    verdict: Pass
    #: The row of skips that ends just before these, if there is one.
    follows: int | None
    #: Whether no later slot has been planned, so that the next skip may extend these.
    is_last: bool


def record_skips(db: Session, skipped: Sequence[Skips]) -> dict[str, int]:
    """Returns, for each entry whose latest slot was skipped, the row that says so."""
    if not skipped:
        return {}
    earlier = select(runs.c.id, runs.c.reason).where(runs.c.id.in_([each.follows for each in skipped if each.follows]))
    reasons = {row.id: row.reason for row in db.execute(earlier)}
    extended = {
        each.follows: each for each in skipped if each.follows and reasons.get(each.follows) == each.verdict.reason
    }
    extend_series(db, {run_id: each.series for run_id, each in extended.items()})
    rows = insert_series(db, [_row(each) for each in skipped if each.follows not in extended])
    rows |= {(each.entry.name, each.series.last_slot): run_id for run_id, each in extended.items()}
    return {each.entry.name: rows[each.entry.name, each.series.last_slot] for each in skipped if each.is_last}


def absorb_previous(db: Session, entry: Entry, run_id: int, slot: datetime, reason: str) -> None:
    """Let a run that a condition has skipped take over the row of the like skips just before it."""
    before = select(runs).where(runs.c.schedule == entry.name, runs.c.id < run_id).order_by(runs.c.id.desc()).limit(1)
    previous = db.execute(before.with_for_update()).first()
    if previous is None or (previous.state, previous.reason) != (SKIPPED, reason) or previous.attempt > 1:
        return
    if previous.slot and entry.timing.next_slot(previous.last_slot or previous.slot) == slot:
        delete_runs(db, runs.c.id == previous.id)
        set_series(db, run_id, Series(previous.slot, slot, (previous.slots or 1) + 1))


def take_out_of_skips(db: Session, entry: Entry, slots: Sequence[datetime]) -> None:
    """These slots, which are in order, are getting runs, so no row may count them as skipped. The entry is locked."""
    reaches = (runs.c.slot <= slots[-1]) & (func.coalesce(runs.c.last_slot, runs.c.slot) >= slots[0])
    found = select(runs).where(runs.c.schedule == entry.name, TAKES_NO_SLOT, reaches).order_by(runs.c.id)
    leaving, emptied, ran = set(slots), list[int](), list[int]()
    for row in db.execute(found.with_for_update()).all():
        if row.last_slot and row.last_slot != row.slot:
            if (series := _series_without(entry, row, leaving)) == []:
                emptied.append(row.id)
            elif series:
                split_series(db, row, series)
                if series[-1].last_slot != row.last_slot:  # a run now comes between it and the next like skip
                    db.execute(update(entries).filter_by(name=row.schedule, last_skip=row.id).values(last_skip=None))
        elif row.slot in leaving:
            # What a job did before it raised Skip is worth keeping.
            (ran if row.attempt and not row.needs_entry else emptied).append(row.id)
    delete_runs(db, among(runs.c.id, "ids", emptied))
    give_up_slots(db, ran)


def _series_without(entry: Entry, row: Row[*tuple[Any, ...]], leaving: set[datetime]) -> list[Series] | None:
    """The series that remain of this one. None if it was not of the entry's present times, so its slots are unknown."""
    remaining, counted, starts_anew = list[Series](), 0, True
    for slot in islice(entry.timing.slots_within(row.slot, row.last_slot), row.slots + 1):
        if slot not in leaving:
            so_far = Series(slot, slot, 0) if starts_anew else remaining.pop()
            remaining.append(Series(so_far.slot, slot, so_far.slots + 1))
        counted, starts_anew = counted + 1, slot in leaving
    return remaining if counted == row.slots else None


def _row(skips: Skips) -> dict[str, object]:
    entry = skips.entry
    # A process that only ends a pause may not have loaded even the engine's jobs.
    job = entry.job if entry.target.job or CALL_JOB in known_jobs() else None
    return {
        "job": job.name if job else CALL_JOB,
        "queue": entry.queue or (job.queue_name if job else "default"),
        "schedule": entry.name,
        **skips.series._asdict(),
        "reason": skips.verdict.reason,
        "cause": skips.verdict.cause,
        "blocked_by": skips.verdict.blocker,
    }
