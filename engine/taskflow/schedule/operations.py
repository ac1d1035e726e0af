"""What an operator does to the schedule. Each `schedule:*` command calls one of these."""

from dataclasses import dataclass, replace
from datetime import datetime

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from taskflow.base.errors import Refused
from taskflow.base.redaction import redact
from taskflow.database import lock, reading, transaction
from taskflow.database.belonging import transaction_for
from taskflow.hosting.logs import current_request_id
from taskflow.ledger.entry_order import unblock, unblock_all
from taskflow.ledger.pauses import MAINTENANCE, all_pauses, clear_pause, set_pause
from taskflow.ledger.requests import record
from taskflow.ledger.tables import runs
from taskflow.schedule import schedule_clock
from taskflow.schedule.adding import add
from taskflow.schedule.backfilling import backfill, cancel_backfill, slots_to_backfill
from taskflow.schedule.catalogue import entries_named, entry_names, find_entry
from taskflow.schedule.decisions import SCHEDULE_PAUSE, entry_pause, obstacle, pauses_with, present_obstacle, runnable
from taskflow.schedule.entry import Entry
from taskflow.schedule.pausing import down, is_down, is_paused, pause, resume, up
from taskflow.schedule.planner import lock_entries
from taskflow.schedule.spelling import spell_duration
from taskflow.schedule.tables import entries
from taskflow.schedule.why import TRIGGERED

__all__ = [
    "INTERRUPT", "Listing", "add", "backfill", "cancel_backfill", "clear_cache", "describe", "down", "entry_names",
    "interrupt", "is_down", "is_paused", "list_entries", "listing_of", "pause", "remove", "resume",
    "slots_to_backfill", "trigger", "up",
]  # fmt: skip

INTERRUPT = "interrupt"


@dataclass(frozen=True)
class Listing:
    name: str
    job: str
    cron: str
    timezone: str
    words: str
    description: str | None
    #: How long after its slot a run may still start, as in `1m30s`.
    expires: str | None
    paused: bool
    #: Why its slots are being skipped, if they are.
    skipped_because: str | None
    next_due: datetime | None
    added: bool
    #: Whether an operator paused it by name, and whether nothing else would skip its slots.
    own_pause: bool
    only_own_pause: bool
    #: Whether it can be triggered and backfilled: its job exists, and this is one of its environments.
    can_run: bool
    #: Another entry, whose pause stops this one too.
    paused_with: str | None = None


def list_entries(*, only: slice = slice(None), containing: str = "") -> list[Listing]:
    now = schedule_clock.now()
    with reading() as db:
        pauses = all_pauses(db)
        found = entries_named(db, [name for name in entry_names(db) if containing.lower() in name.lower()][only])
    return [describe(entry, pauses, now) for entry in found]


def listing_of(db: Session, name: str) -> Listing | None:
    """By its exact name."""
    found = entries_named(db, [name])
    return describe(found[0], all_pauses(db), schedule_clock.now(db)) if found else None


def describe(entry: Entry, pauses: dict[str, datetime], now: datetime) -> Listing:
    timing, own_pause = entry.timing, entry_pause(entry.name) in pauses
    owners_pause = entry_pause(entry.name, by_owner=True)
    other = leader if (leader := pauses_with(entry)) and entry_pause(leader) in pauses else None
    but_its_own = (owners_pause, SCHEDULE_PAUSE, MAINTENANCE, *([entry_pause(other)] if other else ()))
    others = {name: pauses[name] for name in but_its_own if name in pauses}
    return Listing(
        name=entry.name,
        job=entry.job.name,
        cron=timing.expression,
        timezone=timing.timezone,
        words=timing.words(),
        description=entry.description,
        expires=spell_duration(entry.expires_seconds) if entry.expires_seconds else None,
        paused=bool(
            own_pause or other or owners_pause in pauses or (SCHEDULE_PAUSE in pauses and not entry.when_paused)
        ),
        skipped_because=present_obstacle(entry, pauses),
        next_due=timing.next_slot(now),
        added=entry.added,
        own_pause=own_pause,
        only_own_pause=own_pause and not obstacle(entry, others),
        can_run=not obstacle(entry, {}),
        paused_with=other,
    )


def trigger(name: str, *, unless_since: datetime | None = None) -> int:
    """Queue a run with no slot, whatever the entry's pause and conditions say, and return its id.

    It is refused if the entry has been triggered after `unless_since`, so that a request sent twice acts once.
    """
    with transaction_for(f"The trigger of {redact(name)!r}") as db:
        entry = runnable(find_entry(db, name))
        # A beat must see this run before it queues a slot, or this run must see the slot's.
        lock_entries(db, entries.c.name == entry.name, wait=True)
        if unless_since:
            lock(db, f"trigger {entry.name}")  # the entry has no row to lock until a beat has stored it
            since = (runs.c.schedule == entry.name) & TRIGGERED & (runs.c.created_at > unless_since)
            if earlier := db.scalar(select(runs.c.id).where(since).limit(1)):
                raise Refused(f"{entry.name} has just been triggered, as run {earlier}. It was not triggered again.")
        request = entry.request(None, in_turn=True)
        return record(db, [replace(request, request_id=current_request_id())])[0]


def remove(name: str) -> None:
    """Remove an entry that `add` stored. Its runs stay."""
    with transaction_for(f"The removal of the entry {redact(name)!r}") as db:
        entry = find_entry(db, name)
        if not entry.added:
            raise Refused(f"{entry.name!r} is defined in code. Pause it, or drop it there with schedule.remove().")
        db.execute(delete(entries).where(entries.c.name == entry.name))
        for by_owner in (False, True):
            clear_pause(db, entry_pause(entry.name, by_owner=by_owner))


def clear_cache() -> int:
    """Let the runs that are live now block no more slots. Returns how many there were."""
    with transaction() as db:
        return unblock_all(db)


def allow_overlap(run_id: int) -> None:
    """Let this run block no more slots of its entry, as when all that is left for it is to wait."""
    with transaction() as db:
        unblock(db, run_id)


def interrupt() -> None:
    """End every `schedule:run` that is staying for its minute."""
    with transaction() as db:
        clear_pause(db, INTERRUPT)
        set_pause(db, INTERRUPT)
