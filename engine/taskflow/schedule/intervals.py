"""Intervals: the times of `every()`, counted from 1970 or from a `since` of their own."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from itertools import count
from zoneinfo import ZoneInfo

from taskflow import clock
from taskflow.schedule import cron
from taskflow.schedule.cron import Occurrence
from taskflow.schedule.spelling import DAY_NAMES, spell_duration

DAY, WEEK = 86400, 604800
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def origin(seconds: int, since: date, zone: ZoneInfo, at: time = time()) -> str:
    """The first slot, as it is stored: a wall time if the interval is whole days, and else a time with its offset."""
    first = since if isinstance(since, datetime) else datetime.combine(since, at)
    local = first.astimezone(zone) if first.tzinfo else first.replace(tzinfo=zone)
    return (local if seconds % DAY else local.replace(tzinfo=None)).isoformat(" ")


def occurrences(seconds: int, first: datetime | None, zone: ZoneInfo, after: datetime) -> Iterator[Occurrence]:
    """In order of instant. The first few may not be after `after`."""
    length = timedelta(seconds=seconds)
    if first and not first.tzinfo:
        # One early, since a clock change can move a slot past its own wall time.
        passed = (after.astimezone(zone).replace(tzinfo=None) - first) // length - 1
        walls = _series(first + max(passed, 0) * length, length)
        return (Occurrence(cron.fixed_instant(wall, zone), wall) for wall in walls)
    start = (first or _EPOCH).astimezone(UTC)
    passed = (after - start) // length + 1
    instants = _series(start + (max(passed, 0) if first else passed) * length, length)
    return (Occurrence(each, each.astimezone(zone).replace(tzinfo=None)) for each in instants)


def expression(seconds: int, first: datetime | None) -> str:
    if first is None:
        return f"@every {spell_duration(seconds)}"
    length = spell_duration(seconds) if seconds % WEEK else f"{seconds // WEEK}w"
    return f"@every {length} since {first.isoformat(' ', 'seconds' if first.second else 'minutes')}"


def words(seconds: int, first: datetime | None) -> str:
    plain = "Every second" if seconds == 1 else f"Every {spell_duration(seconds)}"
    if first is None:
        return plain
    at = f"{first:%H:%M:%S}" if first.second else f"{first:%H:%M}"
    if seconds % DAY:
        return f"{plain} since {first.date()} {at}"
    amount, unit = (seconds // DAY, "day") if seconds % WEEK else (seconds // WEEK, "week")
    weekday = f" on {DAY_NAMES[first.isoweekday() % 7]}" if unit == "week" else ""
    return f"Every {unit if amount == 1 else f'{amount} {unit}s'}{weekday} at {at} since {first.date()}"


def _series(start: datetime, length: timedelta) -> Iterator[datetime]:
    for number in count():
        if (each := start + number * length).year >= clock.END_OF_TIME:
            return
        yield each
