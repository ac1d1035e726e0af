"""Times as people read and type them for an entry: in its zone, whose clocks skip and repeat hours."""

from datetime import UTC, datetime, timedelta, timezone, tzinfo

from taskflow import clock
from taskflow.base.errors import BadInput


class UnclearTime(BadInput):
    """The clocks skipped that time, or showed it twice."""

    def __init__(self, wall: datetime, zone: tzinfo) -> None:
        first, second = (wall.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
        #: By the offsets before and after the change.
        self.readings = first.astimezone(UTC), second.astimezone(UTC)
        earlier, later = (each.astimezone(zone).isoformat(" ") for each in sorted(self.readings))
        if self.readings[0] < self.readings[1]:
            problem = f"came twice in {zone}, as the clocks went back. Write {earlier} or {later}."
        else:
            problem = f"does not exist in {zone}, as the clocks went forward. Write a time such as {later}."
        super().__init__(f"{wall} {problem}")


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


def _has_offset(text: str) -> bool:
    """Of a time that can be read."""
    return clock.parse_instant(text) == clock.parse_instant(text, timezone(timedelta(minutes=1)))


def _without_abbreviation(text: str) -> tuple[str, str]:
    """Only a time of day can have one, and UTC is an offset."""
    rest, _, last = " ".join(text.split()).rpartition(" ")
    is_one = ":" in rest and last.isalpha() and 3 <= len(last) <= 5 and last.upper() != "UTC"
    return (rest, last.upper()) if is_one else (text, "")
