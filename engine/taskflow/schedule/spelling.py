"""Durations, weekdays and times as people write them. An entry's are in its zone, whose clocks skip and repeat."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo

from taskflow import clock
from taskflow.base.errors import BadInput
from taskflow.schedule.cron import readings

DAY_NAMES = ("Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
_UNITS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = re.compile(
    r"(\d{1,9}(?:\.\d{1,3})?)(w(?:eeks?)?|d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)"
)


class UnclearTime(BadInput):
    """The clocks skipped that time, or showed it twice."""

    def __init__(self, wall: datetime, zone: tzinfo) -> None:
        self.readings = readings(wall, zone)
        earlier, later = (each.astimezone(zone).isoformat(" ") for each in sorted(self.readings))
        if self.readings[0] < self.readings[1]:
            problem = f"came twice in {zone}, as the clocks went back. Write {earlier} or {later}."
        else:
            problem = f"does not exist in {zone}, as the clocks went forward. Write a time such as {later}."
        super().__init__(f"{wall} {problem}")


def parse_duration(given: str | int | timedelta) -> int:
    """Whole seconds, from `1h30m`, `90 minutes`, a number of seconds or a timedelta."""
    if isinstance(given, str):
        text = "".join(given.lower().split())
        if not text or _PART.sub("", text):
            raise BadInput(f"{given!r} is not a duration. Write one like 90s, 15m, 1h30m or 2d.")
        seconds = round(sum(float(amount) * _UNITS[unit[0]] for amount, unit in _PART.findall(text)), 3)
    else:
        seconds = given.total_seconds() if isinstance(given, timedelta) else given
    if not 1 <= seconds <= 3660 * 86400 or seconds % 1:
        raise BadInput(f"The duration {given!r} must be whole seconds, from one second to ten years.")
    return int(seconds)


def spell_duration(seconds: float) -> str:
    parts = []
    if seconds % 1:
        return f"{round(seconds, 3)}s"
    for unit in "dhms":
        amount, seconds = divmod(seconds, _UNITS[unit])
        parts.append(f"{amount:.0f}{unit}" if amount else "")
    return "".join(parts) or "0s"


def parse_time(given: str | int | time) -> time:
    """A time of day to the minute, from `9:00`, `09:00:00`, `9`, `9am` or `1:30 p.m.`."""
    match = re.fullmatch(
        r"(\d\d?)(?::(\d\d)(?::00)?)?(?:([ap])\.?m\.?)?", "".join(str(given).lower().split()), re.ASCII
    )
    if match:
        hour, minute, half = int(match[1]), int(match[2] or 0), match[3]
        if minute < 60 and (1 <= hour <= 12 if half else hour < 24):
            return time(hour % 12 + 12 * (half == "p") if half else hour, minute)
    raise BadInput(f"{given!r} is not a time of day. Write hours and minutes, from 0:00 to 23:59.")


def parse_since(given: date | str) -> date:
    """A date, or a datetime that has a zone only if one was given."""
    if not isinstance(given, date | str):
        raise BadInput(f'since takes a date, a datetime or text such as "2027-01-04 09:00", not {given!r}.')
    if isinstance(given, datetime) and given.microsecond:
        raise BadInput("since must be a fixed time in whole seconds. The present would differ in every process.")
    if isinstance(given, date):
        if not 1900 <= given.year < clock.END_OF_TIME:
            raise BadInput(f"since must be from 1900 to 8999, not {given}.")
        return given
    instant = clock.parse_instant(given, UTC).replace(microsecond=0)
    if _has_offset(given):
        return instant
    return instant.replace(tzinfo=None) if ":" in given or instant.time() != time() else instant.date()


def parse_day(given: int | str) -> int:
    """A weekday's number as in cron, from that number (Sunday is 0 or 7) or its name."""
    text = str(given).strip().lower()
    for number, name in enumerate(DAY_NAMES):
        if text in (str(number), str(number or 7)) or (len(text) >= 3 and f"{name.lower()}s".startswith(text)):
            return number
    raise BadInput(f"{given!r} is not a weekday. Use 0 (Sunday) to 6, or a name.")


def local(instant: datetime, zone: tzinfo) -> str:
    """`2027-01-04 07:30:00 JST`. An entry in UTC spells its times as the rest of TaskFlow does."""
    return clock.iso(instant) if is_utc(zone) else f"{instant.astimezone(zone):%Y-%m-%d %H:%M:%S %Z}"


def local_and_utc(instant: datetime, zone: tzinfo) -> str:
    return clock.iso(instant) if is_utc(zone) else f"{local(instant, zone)} ({clock.iso(instant)})"


def is_utc(zone: tzinfo) -> bool:
    return str(zone) in ("UTC", "Etc/UTC")


def read_time(text: str, zone: tzinfo, *, otherwise: tzinfo | None = None) -> datetime:
    """Read what `clock.parse_instant` does, and what `local` spells.

    A time with neither an offset nor one of the zone's abbreviations is in `otherwise`, or else in the zone.
    """
    rest, abbreviation = _without_abbreviation(text)
    if not abbreviation:
        zone = otherwise or zone
    instant = clock.parse_instant(rest, zone)
    if not abbreviation and (_has_offset(text) or clock.parse_day(text)):
        return instant
    wall = clock.parse_instant(rest).replace(tzinfo=None)
    both = [wall.replace(tzinfo=zone, fold=fold) for fold in (0, 1)]
    meant = {each.astimezone(UTC) for each in both if abbreviation in ("", str(each.tzname()).upper())}
    if not meant:
        raise BadInput(f"{zone} was on {both[0].tzname()} then, not {abbreviation}. Leave that out, or give an offset.")
    if len(meant) > 1:
        raise UnclearTime(wall, zone)
    return meant.pop()


def read_span(text: str, zone: tzinfo, *, otherwise: tzinfo | None = None) -> tuple[datetime, datetime]:
    """Its first and its last instant. A bare date is that whole day, and any other time is as in `read_time`."""
    first = read_time(text, zone, otherwise=otherwise)
    if (day := clock.parse_day(text)) is None:
        return first, first
    next_midnight = datetime.combine(day + timedelta(days=1), time(), otherwise or zone)
    return first, next_midnight.astimezone(UTC) - timedelta(microseconds=1)


def _has_offset(text: str) -> bool:
    """Of a time that can be read. With an offset, the zone makes no difference."""
    return clock.parse_instant(text) == clock.parse_instant(text, timezone(timedelta(minutes=1)))


def _without_abbreviation(text: str) -> tuple[str, str]:
    """Only a time of day can have one, and UTC is an offset."""
    rest, _, last = " ".join(text.split()).rpartition(" ")
    is_one = ":" in rest and last.isalpha() and 3 <= len(last) <= 5 and last.upper() != "UTC"
    return (rest, last.upper()) if is_one else (text, "")
