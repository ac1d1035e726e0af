"""Cron expressions. cronsim reads them and matches wall-clock times; this places those times in a zone."""

import re
from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from taskflow import clock
from taskflow.base.errors import BadInput

FIELDS = ("minute", "hour", "day-of-month", "month", "day-of-week")
MACROS = {
    "@HOURLY": "0 * * * *",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@WEEKLY": "0 0 * * 0",
    "@MONTHLY": "0 0 1 * *",
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
}
#: For each field, how many values it has, and the unit in which `every()` counts them.
_WIDTHS = ((60, "m"), (24, "h"), (31, "d"), (12, None), (7, "d"))
_ANY_TIME = datetime(2000, 1, 1, tzinfo=UTC)


class Occurrence(NamedTuple):
    instant: datetime
    #: The wall-clock time that was asked for, without a zone. A clock change may have skipped it.
    wall: datetime


def normalise(expression: str) -> str:
    """Five fields that cronsim reads as they were meant, or an error that names the bad field."""
    text = " ".join(expression.upper().split())
    if text.startswith("@") and text not in MACROS:
        raise BadInput(f"{expression!r} is not a cron macro. Use {', '.join(MACROS).lower()} or @every.")
    typed = MACROS.get(text, text).split()
    if len(typed) != len(FIELDS):
        raise BadInput(f"{expression!r} must have five fields ({', '.join(FIELDS)}), not {len(typed)}.")
    minute, hour, day, month, weekday = typed
    day, weekday = ("*" if field in ("?", "*/1") else field for field in (day, weekday))
    weekday = re.sub(r"(?<![^,])(?!0+-|SUN-)(\w+)-(?:0|SUN)\b", r"\1-7", weekday)
    if "*" not in (day, weekday):
        # With both days given, either is enough. cronsim would demand both if one began with a star.
        day, weekday = day.replace("*", "1-31"), weekday.replace("*", "0-6")
    fields = " ".join((minute, hour, day, month, weekday))
    for name, field in zip(FIELDS, typed, strict=True):
        if len(field) > 200 or re.search(r"(?<![A-Z])LW?/|/[^,]*/", field):  # cronsim lets these through
            raise _bad_field(expression, name, typed)
    try:
        CronSim(fields, _ANY_TIME)
    except CronSimError as error:
        if str(error) == "Bad day-of-month" and re.fullmatch("3[01]([,-]31)?", day):
            raise BadInput(f"The day-of-month field of {expression!r} names a day that its months lack.") from None
        raise _bad_field(expression, str(error).removeprefix("Bad "), typed) from None
    _refuse_wide_steps(expression, typed)
    return fields


def is_fixed_time(fields: str) -> bool:
    """Whether it names times of day, rather than following elapsed time through a clock change."""
    return not any(field.startswith("*") for field in fields.split()[:2])


def occurrences(fields: str, zone: ZoneInfo, after: datetime) -> Iterator[Occurrence]:
    """In order of instant, under Debian's rule for clock changes. The first few may not be after `after`."""
    fixed = is_fixed_time(fields)
    local = after.astimezone(zone)
    # In the first pass of a repeated hour, the wall times already gone by are still to come again.
    rewind = local.replace(fold=1).astimezone(UTC) - after
    second_pass: deque[Occurrence] = deque()
    for wall in CronSim(fields, local.replace(tzinfo=None, fold=0) - rewind):
        if wall.year >= clock.END_OF_TIME:
            return
        first, second = readings(wall, zone)
        if first > second and not fixed:
            continue
        instant = _end_of_gap(wall, zone) if first > second else first
        while second_pass and second_pass[0].instant < instant:
            yield second_pass.popleft()
        yield Occurrence(instant, wall)
        if first < second and not fixed:
            second_pass.append(Occurrence(second, wall))


def readings(wall: datetime, zone: tzinfo) -> tuple[datetime, datetime]:
    """A wall time by the offsets before and after a clock change: equal, repeated or (reversed) skipped."""
    return wall.replace(tzinfo=zone, fold=0).astimezone(UTC), wall.replace(tzinfo=zone, fold=1).astimezone(UTC)


def fixed_instant(wall: datetime, zone: ZoneInfo) -> datetime:
    """When a time of day fires: in the first pass if the clocks repeat it, and after the gap if they skip it."""
    first, second = readings(wall, zone)
    return _end_of_gap(wall.replace(second=0), zone) if first > second else first


def _end_of_gap(wall: datetime, zone: ZoneInfo) -> datetime:
    while (both := readings(wall, zone))[0] > both[1]:
        wall += timedelta(minutes=1)
    return both[0]


def _refuse_wide_steps(expression: str, typed: list[str]) -> None:
    """Cron starts a step anew with each hour, day or month, so `*/90` would mean hourly."""
    for name, field, (width, unit) in zip(FIELDS, typed, _WIDTHS, strict=True):
        if (step := max(map(int, re.findall(r"/(\d+)", field)), default=0)) <= width:
            continue
        problem = f"The {name} field of {expression[:250]!r} has {width} values, so cron cannot step by {step}."
        length = f"{step}{unit}" if unit else f"{step * 1461 // 48}d"
        since = "" if unit in ("m", "h") else ", since=FIRST_SLOT"
        advice = "Write" if unit else "No interval counts months. The nearest is"
        raise BadInput(f'{problem} {advice} every("{length}"{since}), which as an expression is "@every {length}".')


def _bad_field(expression: str, name: str, typed: list[str]) -> BadInput:
    return BadInput(f"The {name} field of {expression[:250]!r} is not valid: {typed[FIELDS.index(name)][:50]}")
