"""Instants and zones, as TaskFlow reads and writes them. The host's zone and its zone data never matter."""

import calendar
import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, tzinfo
from functools import cache
from importlib.resources import files
from typing import Any
from zoneinfo import ZoneInfo

from taskflow.base.errors import BadInput

#: From 1900 until this year, a time exists in every zone, and in a spreadsheet.
END_OF_TIME = 9000
# Stricter than fromisoformat, which reads "10.30" as a fraction of a second, and a date's offset as its time.
_INSTANT = re.compile(
    r"(\d{4})(?:[-/](?=\d\d?[-/])|(?=\d{4}))(\d\d?)[-/]?(\d\d?)"
    r"(?:[T ](\d\d?(?=:)|\d\d):?(\d\d)(?::?(\d\d)(?:[.,](\d+))?)?( ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?)| \d\d:?\d\d)?)?",
    re.ASCII,
)
_MONTHS = {
    name.upper(): number
    for number in range(1, 13)
    for name in (calendar.month_abbr[number], calendar.month_name[number])
}
_MONTH = "|".join(_MONTHS)
_NAMED_DATE = re.compile(rf"^(?:(\d\d?) ({_MONTH})|({_MONTH}) (\d\d?)),? (\d{{4}})\b,?", re.ASCII)


#: How far a test has moved the engine's time on. See `taskflow.testing`.
shift = timedelta()


def now() -> datetime:
    return datetime.now(UTC) + shift


def iso(instant: datetime) -> str:
    """Spell an instant as `2027-03-14T07:00:00Z`."""
    return instant.astimezone(UTC).replace(tzinfo=None).isoformat(timespec="seconds") + "Z"


def sortable(instant: datetime, plus_seconds: float = 0) -> str:
    """Spell an instant in UTC as SQLAlchemy stores it in SQLite."""
    return f"{instant + timedelta(seconds=plus_seconds):%Y-%m-%d %H:%M:%S.%f}"


def aware(instant: datetime) -> datetime:
    """For times from Python callers, where no zone could mean the host's as well as UTC."""
    if instant.utcoffset() is None:
        raise BadInput(f"{instant} has no time zone. Give an aware datetime.")
    return instant


def parse_instant(text: str, zone: tzinfo = UTC) -> datetime:
    """Read ISO 8601, with a space or a `T` in the middle, or with the month by name. No offset means `zone`."""
    problem = "is not a time from 1900 to 8999"
    with suppress(ValueError, OverflowError):
        if match := _match_instant(text):
            year, month, day, hour, minute, second, fraction, offset = match.groups("0")
            # In a query string, a + arrives as a space.
            offset = "" if offset == "0" else re.sub(r"^ (?=\d)", "+", offset).strip().replace("UTC", "Z")
            if not (1 <= int(month) <= 12 and 1 <= int(day) <= calendar.monthrange(int(year), int(month))[1]):
                problem = "is a day that does not exist"
            spelled = f"{year}-{month:0>2}-{day:0>2}T{hour:0>2}:{minute:0>2}:{second:0>2}.{fraction}{offset}"
            parsed = datetime.fromisoformat(spelled)
            instant = parsed.replace(tzinfo=parsed.tzinfo or zone).astimezone(UTC)
            if 1900 <= instant.year < END_OF_TIME:
                return instant
    raise BadInput(
        f"{text[:60]!r} {problem}. Write the year first, as in 2027-03-14 07:00:00 ({zone}) "
        "or 2027-03-14T08:00:00+01:00."
    )


def parse_day(text: str) -> date | None:
    """The day, if `text` is a date without a time, in any spelling that `parse_instant` reads."""
    match = _match_instant(text)
    return parse_instant(text).date() if match and match[4] is None else None


def parse_zone(name: str) -> ZoneInfo:
    """Find an IANA zone, in any letter case. Its `key` is the proper spelling.

    Its rules are the `tzdata` package's, so all hosts agree. `ZoneInfo(name)` would prefer the host's own files,
    and SQL's AT TIME ZONE reads the database server's.
    """
    key = _zone_keys().get(name.strip().replace(" ", "_").lower())
    if key is None:
        raise BadInput(f"{name[:60]!r} is not a time zone. Use a name such as Europe/Berlin or UTC.")
    return _read_zone(key)


class Zone(ZoneInfo):
    def __reduce__(self) -> tuple[Any, ...]:
        # A plain ZoneInfo that was read from a file can be neither copied nor pickled.
        return parse_zone, (self.key,)


@cache
def _read_zone(key: str) -> Zone:
    with files("tzdata").joinpath("zoneinfo", key).open("rb") as file:
        return Zone.from_file(file, key=key)


def _match_instant(text: str) -> re.Match[str] | None:
    return _INSTANT.fullmatch(_NAMED_DATE.sub(_year_first, " ".join(text.upper().split())))


def _year_first(date: re.Match[str]) -> str:
    return f"{date[5]}-{_MONTHS[date[2] or date[3]]}-{date[1] or date[4]}"


@cache
def _zone_keys() -> dict[str, str]:
    return {key.lower(): key for key in files("tzdata").joinpath("zones").read_text().split()}
