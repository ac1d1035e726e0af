"""What became of all of an entry's slots on one day, in sum."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from taskflow.ledger.tables import SKIPPED, TAKES_NO_SLOT, TAKES_SLOT, Cause, runs
from taskflow.schedule.entry import Entry

UPCOMING, UNRECORDED = "upcoming", "with no record"


def fates_of_slots(db: Session, entry: Entry, first: datetime, last: datetime, now: datetime) -> dict[datetime, str]:
    """In their order, also those that it had under earlier times. Each is a state, `missed`, or one of the above."""
    mine = runs.c.schedule == entry.name
    fates = {slot: UPCOMING if slot > now else UNRECORDED for slot in entry.timing.slots_within(first, last)}
    end = func.coalesce(runs.c.last_slot, runs.c.slot)
    skips = select(runs.c.slot, end, runs.c.cause).where(mine, TAKES_NO_SLOT, runs.c.slot <= last, end >= first)
    for start, stop, cause in db.execute(skips):
        ends = [each for each in (start, stop) if first <= each <= last]
        inside = entry.timing.slots_within(max(start, first), min(stop, last))
        fates |= dict.fromkeys([*ends, *inside], "missed" if cause == Cause.MISSED else SKIPPED)
    ran = select(runs.c.slot, runs.c.state).where(mine, TAKES_SLOT, runs.c.slot.between(first, last))
    return dict(sorted((fates | dict(db.execute(ran).all())).items()))


def in_sum(fates: Sequence[str]) -> str:
    return ", ".join(f"{count:,} {fate}" for fate, count in Counter(fates).most_common())
