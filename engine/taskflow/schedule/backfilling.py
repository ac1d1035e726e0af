"""Running past slots that had no run, and taking that back."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice

from sqlalchemy import ColumnElement, delete, func, select
from sqlalchemy.orm import Session

from taskflow import clock
from taskflow.base.errors import BadInput, NotFound, Refused
from taskflow.base.plurals import plural
from taskflow.database import after_commit, reading, transaction
from taskflow.database.belonging import transaction_for
from taskflow.database.schema import among
from taskflow.jobs.cancelling import cancel_tree
from taskflow.jobs.definition import known_jobs
from taskflow.ledger.cancelling import cancel_stale_hooks, cancel_waiting
from taskflow.ledger.claims import CLAIM_COLUMNS, Claim
from taskflow.ledger.requests import record
from taskflow.ledger.retention import delete_runs, last_pruned_slot
from taskflow.ledger.start_window import outwait_cancels
from taskflow.ledger.tables import CANCELLED, LIVE, QUEUED, TAKES_SLOT, forgotten, runs, tags
from taskflow.ledger.transitions import record_hooks
from taskflow.schedule import schedule_clock
from taskflow.schedule.catalogue import find_entry
from taskflow.schedule.decisions import runnable
from taskflow.schedule.definitions import insert_missing
from taskflow.schedule.entry import Entry
from taskflow.schedule.planner import lock_entries
from taskflow.schedule.skips import take_out_of_skips
from taskflow.schedule.spelling import local
from taskflow.schedule.tables import entries

MAX_BACKFILL = 10_000
#: A person is told the count, and asked, before more slots than this are queued.
BIG_BACKFILL = 10
#: The runs of one backfill share a tag that starts so.
TAG = "backfill-"
_CANCELLED = "Its backfill was cancelled by an operator."
_NEVER_STARTED = (runs.c.state == CANCELLED) & (runs.c.attempt == 0)


@dataclass(frozen=True)
class Backfill:
    """What is left of one: its live runs, and the slots that they reach from and to."""

    tag: str
    left: int
    first: datetime
    last: datetime


def slots_to_backfill(name: str, start: datetime, end: datetime) -> list[datetime]:
    """Those that `backfill` would queue now."""
    with reading() as db:
        entry = runnable(find_entry(db, name))
        return _without_a_run(db, entry, _past_slots(entry, start, end, schedule_clock.now(db)))


def backfill(name: str, start: datetime, end: datetime, *, at_most: int = MAX_BACKFILL) -> list[int]:
    """Queue the past slots from `start` to `end`, both included, that have no run. They go in slot order.

    A run that was cancelled before it started is none. `at_most` is the count that someone has agreed to.
    """
    now = schedule_clock.now()
    with transaction_for("A backfill") as db:
        entry = runnable(find_entry(db, name))
        past = _past_slots(entry, start, end, now)
        insert_missing(db, [entry], now)
        lock_entries(db, entries.c.name == entry.name, wait=True)
        cancelled = _between(entry, start, end) & _NEVER_STARTED
        # Locked before they are counted, so that none is retried in between.
        db.execute(select(runs.c.id).where(cancelled).order_by(runs.c.id).with_for_update())
        slots = _without_a_run(db, entry, past)
        if len(slots) > at_most:
            raise Refused(f"By now that is {plural(len(slots), 'slot')}, not {at_most:,}. Nothing was queued.")
        if not slots:
            return []
        replaced = [run.id for run in delete_runs(db, cancelled & runs.c.slot.in_(slots))]
        cancel_stale_hooks(db, replaced, runs.c.state == QUEUED, "The slot of run {} was backfilled")
        db.execute(delete(forgotten).where(forgotten.c.schedule == entry.name, forgotten.c.slot.in_(slots)))
        take_out_of_skips(db, entry, slots)
        tag = TAG + secrets.token_hex(4)
        requests = (entry.request(slot, in_turn=True) for slot in slots)
        # Someone has asked for these slots, however stale they are.
        return record(db, [replace(each, tags=(*each.tags, tag), expires_at=None) for each in requests])


def live_backfills(db: Session, entry: Entry) -> list[Backfill]:
    reach = (func.count(), func.min(runs.c.slot), func.max(runs.c.slot))
    found = select(tags.c.tag, *reach).join(runs).where(runs.c.schedule == entry.name, LIVE, tags.c.tag.startswith(TAG))
    return [Backfill(*row) for row in db.execute(found.group_by(tags.c.tag).order_by(func.min(runs.c.slot)))]


def cancel_backfill(name: str, tag: str | None = None) -> int:
    """Cancel the live runs of the entry's backfills, or of the one with this tag. Returns how many there were."""
    with transaction() as db:
        entry = find_entry(db, name)
        if tag is not None and not (tag := tag.strip().lower()).startswith(TAG):
            raise NotFound(f"{tag[:60]!r} is no backfill's tag. Leave it out to cancel all those of the entry.")
        tagged = select(tags.c.run_id).where(tags.c.tag == tag if tag else tags.c.tag.startswith(TAG))
        live = select(*CLAIM_COLUMNS).where(runs.c.schedule == entry.name, LIVE, runs.c.id.in_(tagged))
        claims = list(map(Claim._make, db.execute(live.order_by(runs.c.id).with_for_update())))
        # A run that has not started has no thread and no parts, so thousands can end in one statement.
        with_callbacks = {name for name, job in known_jobs().items() if job.cancel_callback}
        plain = {each.run_id for each in claims if each.attempt == 0 and each.job not in with_callbacks}
        cancel_waiting(db, among(runs.c.id, "ids", list(plain)), _CANCELLED)
        for claim in claims:
            if claim.run_id in plain:
                record_hooks(db, claim, CANCELLED)
            else:
                cancel_tree(db, claim.run_id, _CANCELLED)
        after_commit(db, outwait_cancels)
    return len(claims)


def after_backfill(queued: int) -> str:
    return f"Queued {plural(queued, 'slot')} that had no run." if queued else "No slot of that time lacks a run."


def after_cancel(cancelled: int) -> str:
    if not cancelled:
        return "No backfilled run was left to cancel."
    return f"Cancelled {plural(cancelled, 'run')}. A slot that had not started can be backfilled again."


def _past_slots(entry: Entry, start: datetime, end: datetime, now: datetime) -> list[datetime]:
    if clock.aware(start) > clock.aware(end) or start > now:
        raise BadInput("A backfill must start in the past, and end no earlier than it starts.")
    slots = list(islice(entry.timing.slots_within(start, min(end, now)), MAX_BACKFILL + 1))
    if len(slots) > MAX_BACKFILL:
        raise BadInput(f"That is more than {MAX_BACKFILL:,} slots. Backfill a shorter time.")
    return slots


def _without_a_run(db: Session, entry: Entry, slots: Sequence[datetime]) -> list[datetime]:
    if not slots:
        return []
    ran = select(runs.c.slot).where(_between(entry, slots[0], slots[-1]), ~_NEVER_STARTED)
    deleted = select(forgotten.c.slot).where(forgotten.c.schedule == entry.name, ~forgotten.c.unstarted)
    taken = {*db.scalars(ran), *db.scalars(deleted)}
    # Read second: if a prune deleted runs before the first read, this one sees how far it went.
    pruned = last_pruned_slot(db, entry.name)
    if pruned and slots[0] <= pruned:
        raise Refused(
            f"The history of {entry.name!r} up to {local(pruned, entry.timing.zone)} is pruned, so a backfill could "
            "repeat a slot that ran. Start after that time."
        )
    return [slot for slot in slots if slot not in taken]


def _between(entry: Entry, first: datetime, last: datetime) -> ColumnElement[bool]:
    return (runs.c.schedule == entry.name) & runs.c.slot.between(first, last) & TAKES_SLOT
