"""What to tell an operator who has paused or continued: what holds now, which may be less than was asked for."""

from collections.abc import Sequence

from taskflow.base.errors import Refused
from taskflow.database import reading
from taskflow.ledger.pauses import MAINTENANCE, all_pauses
from taskflow.schedule.catalogue import find_entry
from taskflow.schedule.decisions import SCHEDULE_PAUSE, present_obstacle
from taskflow.schedule.pausing import loaded_entries, name_meant, paused_entries

_NAMED = 5


def after_pause(name: str | None, *, changed: bool) -> str:
    state = "is paused." if changed else "was paused already."
    with reading() as db:
        if name is not None:
            return f"{name_meant(db, name)} {state}"
        pauses = all_pauses(db)
    exempt = [each.name for each in loaded_entries().values() if not present_obstacle(each, pauses)]
    return f"The schedule {state}" + (f" Exempt from that: {_some(exempt)}." if exempt else "")


def after_resume(name: str | None, *, changed: bool) -> str:
    with reading() as db:
        pauses = all_pauses(db)
        if name is None:
            text = "The schedule continues." if changed else "The schedule was not paused."
            if MAINTENANCE in pauses:
                text = "The schedule is not paused now, but maintenance mode skips its slots until `taskflow up`."
            paused = paused_entries(pauses)
            return text + (f" Still paused by name: {_some(paused)}." if paused else "")
        name = name_meant(db, name)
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
