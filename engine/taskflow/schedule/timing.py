"""An entry's times, and the slots that follow from them. Pure arithmetic: no clock and no database."""

import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from datetime import UTC, date, datetime, timedelta
from functools import cached_property, lru_cache
from itertools import islice, takewhile
from zoneinfo import ZoneInfo

from cronsim import CronSim

from taskflow import clock
from taskflow.base.errors import BadInput
from taskflow.schedule import cron, intervals
from taskflow.schedule.cron import Occurrence
from taskflow.schedule.spelling import DAY_NAMES, parse_duration, parse_since

SECOND = timedelta(seconds=1)
#: After this many excluded times in a row, the limits are taken to exclude them all.
MAX_EXCLUDED = 10_000
#: Minutes since midnight, both ends included. It crosses midnight if the first is the greater.
Window = tuple[int, int]


@dataclass(frozen=True)
class Timing:
    #: Five cron fields, or a number of seconds. An interval counts from `since` or 1970, so all beats agree on it.
    period: str | int
    timezone: str = "UTC"
    days: tuple[int, ...] = ()
    between: tuple[Window, ...] = ()
    unless_between: tuple[Window, ...] = ()
    #: The days that the entry is narrowed to, even where `period` holds them. They change no slot.
    open_days: tuple[int, ...] = field(default=(), compare=False)
    #: An interval's first slot, as `intervals.origin` spells it.
    since: str | None = None

    @cached_property
    def stored(self) -> str:
        """A change in this text starts the entry anew, so a field that is not used stays out of it."""
        left_out = ("open_days",) if self.since else ("open_days", "since")
        return json.dumps({name: value for name, value in asdict(self).items() if name not in left_out})

    @property
    def is_narrowed(self) -> bool:
        return bool(self.days or self.open_days or self.between or self.unless_between)

    def excludes(self, instant: datetime) -> bool:
        """Whether its days or windows rule out a start then. A window's last minute counts whole."""
        wall = self._wall(instant).replace(microsecond=0)
        if self.open_days and wall.isoweekday() % 7 not in self.open_days:
            return True
        return all(self._excluded_until(each) for each in (wall, wall.replace(second=0)))

    @property
    def zone(self) -> ZoneInfo:
        return clock.parse_zone(self.timezone)

    @property
    def expression(self) -> str:
        return self.period if isinstance(self.period, str) else intervals.expression(self.period, self._first)

    @property
    def within_minutes(self) -> bool:
        """Whether some slots fall between whole minutes."""
        return isinstance(self.period, int) and bool(self.period % 60 or (self._first and self._first.second))

    @property
    def is_fixed_time(self) -> bool:
        """Whether it keeps its times of day through a clock change."""
        if isinstance(self.period, str):
            return cron.is_fixed_time(self.period)
        return self._first is not None and self._first.tzinfo is None

    def words(self) -> str:
        if isinstance(self.period, str):
            parts = [CronSim(self.period, datetime(2000, 1, 1, tzinfo=UTC)).explain()]
        else:
            parts = [intervals.words(self.period, self._first)]
        if self.days:
            parts.append("only on " + ", ".join(DAY_NAMES[day][:3] for day in self.days))
        for phrase, windows in (("between", self.between), ("except between", self.unless_between)):
            parts += [f"{phrase} {a // 60:02}:{a % 60:02} and {b // 60:02}:{b % 60:02}" for a, b in windows]
        return ", ".join(parts)

    def occurrences(self, after: datetime) -> Iterator[Occurrence]:
        """The allowed times from `after` on. Times that one clock change skips share an instant."""
        candidates = self._candidates(after)
        excluded = 0
        while excluded < MAX_EXCLUDED and (found := next(candidates, None)):
            if found.instant <= after:
                continue
            if (reconsider := self._excluded_until(found.wall)) is None:
                excluded = 0
                yield found
                continue
            excluded += 1
            # Jump over what is excluded too, but only where the clock does not change on the way.
            target = found.instant + (reconsider - found.wall) - SECOND
            if target > found.instant and self._wall(target) == reconsider - SECOND:
                after, candidates = target, self._candidates(target)

    def slots(self, after: datetime) -> Iterator[datetime]:
        """Every slot later than `after`, in order, in UTC."""
        last = after = after.astimezone(UTC)
        for instant, _ in self.occurrences(after):
            if instant > last:
                last = instant
                yield instant

    def slots_within(self, first: datetime, last: datetime) -> Iterator[datetime]:
        """Both ends are included."""
        return takewhile(lambda slot: slot <= last, self.slots(first - timedelta(microseconds=1)))

    def next_slot(self, after: datetime) -> datetime | None:
        return next(self.slots(after), None)

    def latest_slot(self, until: datetime) -> datetime | None:
        for doublings in range(31):
            span = timedelta(seconds=2**doublings)
            if found := deque(self.slots_within(until - span, until), maxlen=1):
                return found[0]
        return None

    def _candidates(self, after: datetime) -> Iterator[Occurrence]:
        if isinstance(self.period, str):
            return cron.occurrences(self.period, self.zone, after)
        return intervals.occurrences(self.period, self._first, self.zone, after)

    @property
    def _first(self) -> datetime | None:
        return datetime.fromisoformat(self.since) if self.since else None

    def _wall(self, instant: datetime) -> datetime:
        return instant.astimezone(self.zone).replace(tzinfo=None)

    def _excluded_until(self, wall: datetime) -> datetime | None:
        """None if this time is allowed; else a later wall time before which nothing is."""
        if self.days and wall.isoweekday() % 7 not in self.days:
            return wall.replace(hour=0, minute=0, second=0) + timedelta(days=1)
        minutes = wall.hour * 60 + wall.minute + wall.second / 60
        inside = [_inside(minutes, window) for window in self.between]
        if all(inside) and not any(_inside(minutes, window) for window in self.unless_between):
            return None
        return wall.replace(second=0) + timedelta(minutes=1) if wall.second else wall + SECOND


def _inside(minutes: float, window: Window) -> bool:
    start, end = window
    return start <= minutes <= end if start <= end else minutes >= start or minutes <= end


@lru_cache(maxsize=4096)
def stored_timing(stored: str) -> Timing:
    fields = json.loads(stored)
    between, unless = [tuple(map(tuple, fields[name])) for name in ("between", "unless_between")]
    return Timing(
        fields["period"], fields["timezone"], tuple(fields["days"]), between, unless, since=fields.get("since")
    )


def parse_expression(expression: str) -> tuple[str | int, date | None]:
    """Its period, and the `since` of one like `@every 2w since 2027-01-04 09:00`."""
    macro, _, rest = " ".join(expression.split()).partition(" ")
    if macro.lower() != "@every":
        return cron.normalise(expression), None
    duration, *since = re.split(r",? since[ =]", rest, maxsplit=1, flags=re.IGNORECASE)
    return parse_duration(duration), parse_since(since[0]) if since else None


def next_slots(
    expression: str, *, timezone: str = "UTC", after: datetime | None = None, count: int = 1
) -> list[datetime]:
    """The next slots of a cron expression, in UTC. Raises ValueError if it is invalid or never falls due."""
    (period, since), zone = parse_expression(expression), clock.parse_zone(timezone)
    timing = Timing(period, zone.key, since=intervals.origin(int(period), since, zone) if since else None)
    found = list(islice(timing.slots(clock.aware(after or clock.now())), count))
    if count and not found:
        raise BadInput(f"The day-of-month, month and day-of-week of {expression!r} never coincide.")
    return found
