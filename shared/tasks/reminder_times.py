"""When a person's daily reminder comes, and how far ahead it has to look. A day is one in their own zone."""

from datetime import date, datetime, time, timedelta
from functools import lru_cache
from itertools import islice, pairwise

from taskflow import clock
from taskflow.schedule import Timing, fixed_instant, schedule

#: It reminds those who have chosen no time.
DEFAULT_ENTRY = "tasks:remind"
_SHORTEST_DAY = timedelta(hours=22)


def cron_of(reminder_time: str) -> str:
    chosen = time.fromisoformat(reminder_time)
    return f"{chosen.minute} {chosen.hour} * * *"


def timing_of(reminder_time: str | None, timezone: str) -> Timing | None:
    return Timing(cron_of(reminder_time), timezone) if reminder_time else default_timing()


def default_timing() -> Timing | None:
    """None if the operator has removed the entry, or made something other than a daily reminder of it."""
    entry = schedule.entries().get(DEFAULT_ENTRY)
    if entry is None or entry.target.arguments.get("hours", 24) != 24:
        return None
    return entry.timing if _is_at_most_daily(entry.timing, clock.now().date()) else None


def start_of_today(timezone: str, now: datetime) -> datetime:
    return _start_of(_today(timezone, now), timezone)


def first_after_today(timing: Timing, timezone: str, now: datetime) -> datetime:
    """Today's reminder has to reach that far, since it is the only one today."""
    return _first_from(timing, _today(timezone, now) + timedelta(days=1), timezone)


def has_passed_today(timing: Timing, timezone: str, now: datetime) -> bool:
    return _first_from(timing, _today(timezone, now), timezone) <= now


def _today(timezone: str, now: datetime) -> date:
    return now.astimezone(clock.parse_zone(timezone)).date()


def _start_of(day: date, timezone: str) -> datetime:
    return fixed_instant(datetime.combine(day, time()), clock.parse_zone(timezone))


@lru_cache(1024)
def _first_from(timing: Timing, day: date, timezone: str) -> datetime:
    start = _start_of(day, timezone)
    return timing.next_slot(start - timedelta(seconds=1)) or start


@lru_cache(8)
def _is_at_most_daily(timing: Timing, day: date) -> bool:
    slots = islice(timing.slots(_start_of(day, "UTC")), 8)
    return all(second - first >= _SHORTEST_DAY for first, second in pairwise(slots))
