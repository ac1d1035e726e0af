"""Pauses and maintenance mode. They work when the jobs do not load, which is when an operator needs them most."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from taskflow.base.errors import BadInput, Refused
from taskflow.database import reading
from taskflow.database.belonging import transaction_for
from taskflow.database.transactions import open_transaction
from taskflow.hosting import current_host
from taskflow.ledger.pauses import MAINTENANCE, all_pauses, clear_pause, has_pause, set_pause
from taskflow.schedule import schedule_clock
from taskflow.schedule.catalogue import find_entry, meant_by
from taskflow.schedule.decisions import SCHEDULE_PAUSE, entry_pause, obstacle, present_obstacle
from taskflow.schedule.entry import Entry, Target
from taskflow.schedule.planner import EntryRow, definition_of, plan_named
from taskflow.schedule.registry import schedule
from taskflow.schedule.tables import entries
from taskflow.schedule.timing import stored_timing

_NAMED = 5


def pause(name: str | None = None, *, by_owner: bool = False) -> bool:
    """Skip the slots of one entry, or of all. False means that it was paused already.

    `by_owner` is for the person whom an entry serves. Their pause and an operator's are apart, and either holds it.
    """
    with transaction_for("A pause of the schedule") as db:
        if name is None:
            return set_pause(db, _whole_pause(by_owner))
        return set_pause(db, entry_pause(_name_meant(db, name), by_owner=by_owner))


def resume(name: str | None = None, *, by_owner: bool = False) -> bool:
    """Undo `pause` with the same arguments. False means that it was not paused."""
    if name is None:
        return _end_pause(_whole_pause(by_owner))
    with transaction_for("The end of an entry's pause") as db:
        meant = _name_meant(db, name)
        stops_others = meant in current_host().paused_with.values()
        return _end_pause(entry_pause(meant, by_owner=by_owner), only=None if stops_others else meant)


def down() -> bool:
    with transaction_for("Maintenance mode") as db:
        return set_pause(db, MAINTENANCE)


def up() -> bool:
    return _end_pause(MAINTENANCE)


def is_paused(db: Session, name: str | None = None, *, by_owner: bool = False) -> bool:
    """Whether `pause` with the same arguments is in force. The name must be exact."""
    return has_pause(db, _whole_pause(by_owner) if name is None else entry_pause(name, by_owner=by_owner))


def is_down(db: Session) -> bool:
    return has_pause(db, MAINTENANCE)


def after_pause(name: str | None, *, changed: bool) -> str:
    """What to tell the operator: what holds now, which may be less than was asked for."""
    state = "is paused." if changed else "was paused already."
    with reading() as db:
        if name is not None:
            name = _name_meant(db, name)
            jobs = [job for job, entry in current_host().paused_with.items() if entry == name]
            return f"{name} {state}" + (f" That also stops the entries of {_some(jobs)}." if jobs else "")
        pauses = all_pauses(db)
    exempt = [each.name for each in _loaded_entries().values() if not present_obstacle(each, pauses)]
    return f"The schedule {state}" + (f" Exempt from that: {_some(exempt)}." if exempt else "")


def after_resume(name: str | None, *, changed: bool) -> str:
    with reading() as db:
        pauses = all_pauses(db)
        if name is None:
            text = "The schedule continues." if changed else "The schedule was not paused."
            if MAINTENANCE in pauses:
                text = "The schedule is not paused now, but maintenance mode skips its slots until `taskflow up`."
            paused = _paused_entries(pauses)
            return text + (f" Still paused by name: {_some(paused)}." if paused else "")
        name = _name_meant(db, name)
        try:
            obstacle = present_obstacle(find_entry(db, name), pauses)
        except Refused:  # its code did not load, and only that says whether it is exempt
            obstacle = "The schedule is paused." if SCHEDULE_PAUSE in pauses else None
    if obstacle:
        own = f"The pause of {name} is lifted" if changed else f"{name} has no pause of its own"
        return f"{own}, but its slots are still skipped. {obstacle}"
    return f"{name} continues." if changed else f"{name} was not paused."


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")


def _paused_entries(pauses: Mapping[str, datetime]) -> list[str]:
    """Those that an operator has paused by name."""
    prefix = entry_pause("")
    return sorted(each.removeprefix(prefix) for each in pauses if each.startswith(prefix))


def _name_meant(db: Session, name: str) -> str:
    try:
        return find_entry(db, name).name
    except Refused:
        # The database may know an entry that this process could not load.
        if meant := meant_by(name, [*db.scalars(select(entries.c.name)), *_paused_entries(all_pauses(db))]):
            return meant
        raise


def _whole_pause(by_owner: bool) -> str:
    if by_owner:
        raise BadInput("by_owner needs the name of an entry. Only an operator pauses the whole schedule.")
    return SCHEDULE_PAUSE


def _end_pause(name_of_pause: str, *, only: str | None = None) -> bool:
    """If no beat saw the slots of the pause, it must not catch up on them once the pause is over."""
    with nullcontext(mine) if (mine := open_transaction()) else reading() as db:
        now, pauses = schedule_clock.now(db), all_pauses(db)
        due = select(entries.c.name).where(entries.c.next_slot <= now).order_by(entries.c.name)
        names = db.scalars(due if only is None else due.where(entries.c.name == only)).all()
    if name_of_pause in pauses:
        defined = _loaded_entries()
        plan_named(names, lambda row: _held_back(row, defined, pauses), now, wait=True)
    with transaction_for("The end of a pause") as db:
        return clear_pause(db, name_of_pause)


def _loaded_entries() -> Mapping[str, Entry]:
    try:
        return schedule.entries()
    except Refused:
        return {}


def _held_back(row: EntryRow, defined: Mapping[str, Entry], pauses: Mapping[str, datetime]) -> Entry | None:
    """The entry, if its slots are being skipped. Any other is left to the beat."""
    entry = definition_of(row, defined)
    if entry is None or entry.broken:
        entry = _stand_in(row, pauses)
    return entry if obstacle(entry, pauses) else None


def _stand_in(row: EntryRow, pauses: Mapping[str, datetime]) -> Entry:
    """For an entry that this process cannot build. It is held back only where the real one must be."""
    from_code = row.command is None  # which may exempt it
    owed_a_run = row.next_slot < pauses.get(MAINTENANCE, row.next_slot)
    timing = stored_timing(row.timing)
    return Entry(row.name, Target(), timing, when_paused=from_code, in_maintenance=from_code or owed_a_run)
