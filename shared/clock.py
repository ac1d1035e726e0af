"""Instants and zones, as TaskFlow reads and writes them. The host's zone never matters."""

import re
import zoneinfo
from datetime import UTC, datetime, tzinfo
from functools import cache

from shared.errors import BadInput

#: From 1900 until this year, a time exists in every zone, and in a spreadsheet.
END_OF_TIME = 9000


def now() -> datetime:
    return datetime.now(UTC)


def iso(instant: datetime) -> str:
    """Spell an instant as `2027-03-14T07:00:00Z`."""
    return instant.astimezone(UTC).replace(tzinfo=None).isoformat(timespec="seconds") + "Z"


def parse_instant(text: str, zone: tzinfo = UTC) -> datetime:
    """Read ISO 8601, with a space or a `T` in the middle. No offset means `zone`."""
    tidy = re.sub(r" ?(UTC|Z)$", "Z", " ".join(text.upper().split()))
    tidy = re.sub(r"^(\d{4})[-/](\d\d?)[-/](\d\d?)", lambda date: "{}-{:0>2}-{:0>2}".format(*date.groups()), tidy)
    tidy = re.sub(r"(?<=[ T])(?=\d:)", "0", tidy)
    tidy = re.sub(r"(?<=:\d\d) (?=\d\d:\d\d$)", "+", tidy)  # in a query string, a + arrives as a space
    try:
        parsed = datetime.fromisoformat(tidy)
        if not 1900 <= parsed.year < END_OF_TIME:
            raise ValueError
        return parsed.replace(tzinfo=parsed.tzinfo or zone).astimezone(UTC)
    except ValueError:
        raise BadInput(
            f"{text[:60]!r} is not a time from 1900 to 8999. Write the year first, as in 2027-03-14 07:00:00 (UTC) "
            "or 2027-03-14T08:00:00+01:00."
        ) from None


def parse_zone(name: str) -> zoneinfo.ZoneInfo:
    """Find an IANA zone, in any letter case. Its `key` is the proper spelling."""
    key = _zone_keys().get(name.strip().replace(" ", "_").lower())
    if key is None:
        raise BadInput(f"{name[:60]!r} is not a time zone. Use a name such as Europe/Berlin or UTC.")
    return zoneinfo.ZoneInfo(key)


@cache
def _zone_keys() -> dict[str, str]:
    return {key.lower(): key for key in zoneinfo.available_timezones() - {"localtime"}}
