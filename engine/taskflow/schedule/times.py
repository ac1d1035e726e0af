"""The vocabulary of when an entry runs: Laravel's frequencies and constraints, in any order."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from taskflow.base.errors import BadInput
from taskflow.clock import parse_zone
from taskflow.jobs.values.lossless import zone_name
from taskflow.schedule import cron, intervals
from taskflow.schedule.spelling import parse_day, parse_duration, parse_since, parse_time
from taskflow.schedule.timing import Timing, Window, parse_expression

P = ParamSpec("P")
B = TypeVar("B", bound="Times")
TimeOfDay = str | int | time
Days = int | str | Iterable[int | str]


class step(Generic[P]):
    """Makes a method chain. Its complaint waits until load, when the entry's name is known."""

    def __init__(self, method: Callable[Concatenate[Any, P], object]) -> None:
        self._method = method

    def __get__(self, builder: B, _owner: object) -> Callable[P, B]:
        def chained(*args: P.args, **kwargs: P.kwargs) -> B:
            builder.before_change()
            try:
                self._method(builder, *args, **kwargs)
            except (ValueError, TypeError) as error:
                builder.problems.append(str(error))
            return builder

        return chained


@dataclass(frozen=True)
class _Frequency:
    #: Cron fields, where `{at}` stands for the minute and hour that `at()` gives; or seconds.
    period: str | int
    #: Its weekday, unless the entry names some.
    weekday: tuple[int, ...] = ()
    #: Where an interval is counted from.
    since: date | None = None

    @property
    def takes_at(self) -> bool:
        return "{at}" in str(self.period) or (self.since is not None and not isinstance(self.since, datetime))

    @property
    def zone(self) -> str | None:
        """Whole days keep their time of day, so it matters in which zone `since` gave that."""
        if isinstance(self.since, datetime) and not int(self.period) % intervals.DAY:
            return zone_name(self.since.tzinfo)
        return None


_DAILY = _Frequency("{at} * * *")


class Times:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self._frequency: _Frequency | None = None
        self._daily_unless_told = False
        self._at: time | None = None
        self._days: set[int] = set()
        self._between: list[Window] = []
        self._unless_between: list[Window] = []
        self._timezone: str | None = None

    def before_change(self) -> None:
        """Raises if it is too late for one."""

    @step
    def cron(self, expression: str) -> None:
        period, since = parse_expression(str(expression))
        self._repeat(period, since=since)

    @step
    def every(self, duration: str | int | timedelta, *, since: date | str | None = None) -> None:
        """`since` is the first slot, in the entry's zone. From there, whole days keep their time of day."""
        self._repeat(parse_duration(duration), since=None if since is None else parse_since(since))

    # fmt: off
    def every_second(self) -> Self: return self.every(1)
    def every_two_seconds(self) -> Self: return self.every(2)
    def every_five_seconds(self) -> Self: return self.every(5)
    def every_ten_seconds(self) -> Self: return self.every(10)
    def every_fifteen_seconds(self) -> Self: return self.every(15)
    def every_twenty_seconds(self) -> Self: return self.every(20)
    def every_thirty_seconds(self) -> Self: return self.every(30)

    def every_minute(self) -> Self: return self.cron("* * * * *")
    def every_two_minutes(self) -> Self: return self.cron("*/2 * * * *")
    def every_three_minutes(self) -> Self: return self.cron("*/3 * * * *")
    def every_four_minutes(self) -> Self: return self.cron("*/4 * * * *")
    def every_five_minutes(self) -> Self: return self.cron("*/5 * * * *")
    def every_ten_minutes(self) -> Self: return self.cron("*/10 * * * *")
    def every_fifteen_minutes(self) -> Self: return self.cron("*/15 * * * *")
    def every_thirty_minutes(self) -> Self: return self.cron("*/30 * * * *")

    def hourly(self) -> Self: return self._hours("*", 0)
    def hourly_at(self, minute: int | Iterable[int]) -> Self: return self._hours("*", minute)
    def every_odd_hour(self, minute: int = 0) -> Self: return self._hours("1-23/2", minute)
    def every_two_hours(self, minute: int = 0) -> Self: return self._hours("*/2", minute)
    def every_three_hours(self, minute: int = 0) -> Self: return self._hours("*/3", minute)
    def every_four_hours(self, minute: int = 0) -> Self: return self._hours("*/4", minute)
    def every_six_hours(self, minute: int = 0) -> Self: return self._hours("*/6", minute)

    def daily(self) -> Self: return self._dates("*", "*")
    def monthly(self) -> Self: return self._dates(1, "*")
    def quarterly(self) -> Self: return self._dates(1, "1-12/3")
    def yearly(self) -> Self: return self._dates(1, 1)

    def weekdays(self) -> Self: return self.days(1, 2, 3, 4, 5)
    def weekends(self) -> Self: return self.days(6, 0)
    def sundays(self) -> Self: return self.days(0)
    def mondays(self) -> Self: return self.days(1)
    def tuesdays(self) -> Self: return self.days(2)
    def wednesdays(self) -> Self: return self.days(3)
    def thursdays(self) -> Self: return self.days(4)
    def fridays(self) -> Self: return self.days(5)
    def saturdays(self) -> Self: return self.days(6)
    # fmt: on

    def daily_at(self, at: TimeOfDay) -> Self:
        self._daily_unless_told = True  # as in Laravel, `weekly().daily_at(...)` stays weekly
        return self.at(at)

    def twice_daily(self, first: int = 1, second: int = 13) -> Self:
        return self.twice_daily_at(first, second, 0)

    def twice_daily_at(self, first: int = 1, second: int = 13, minute: int = 0) -> Self:
        return self._hours(f"{first},{second}", minute)

    @step
    def weekly(self) -> None:
        self._repeat(_DAILY.period, weekday=(0,))

    def weekly_on(self, day: Days, at: TimeOfDay | None = None) -> Self:
        return self.weekly().days(day)._maybe_at(at)

    def monthly_on(self, day: int = 1, at: TimeOfDay | None = None) -> Self:
        return self._dates(day, "*")._maybe_at(at)

    def twice_monthly(self, first: int = 1, second: int = 16, at: TimeOfDay | None = None) -> Self:
        return self._dates(f"{first},{second}", "*")._maybe_at(at)

    def last_day_of_month(self, at: TimeOfDay | None = None) -> Self:
        return self._dates("L", "*")._maybe_at(at)

    def quarterly_on(self, day: int = 1, at: TimeOfDay | None = None) -> Self:
        return self._dates(day, "1-12/3")._maybe_at(at)

    def yearly_on(self, month: int | str = 1, day: int = 1, at: TimeOfDay | None = None) -> Self:
        return self._dates(day, month)._maybe_at(at)

    @step
    def at(self, at: TimeOfDay) -> None:
        if self._at not in (None, parse_time(at)):
            raise BadInput("It has two times of day. Use twice_daily(), cron() or a second entry.")
        self._at = parse_time(at)

    @step
    def days(self, *days: Days) -> None:
        listed = [day for each in days for day in ([each] if isinstance(each, int | str) else each)]
        if not listed:
            raise BadInput("days() needs at least one weekday.")
        self._days |= set(map(parse_day, listed))

    @step
    def between(self, start: TimeOfDay, end: TimeOfDay) -> None:
        self._between.append(_window(start, end))

    @step
    def unless_between(self, start: TimeOfDay, end: TimeOfDay) -> None:
        self._unless_between.append(_window(start, end))

    @step
    def timezone(self, name: object) -> None:
        self._timezone = parse_zone(str(name)).key

    def _maybe_at(self, at: TimeOfDay | None) -> Self:
        return self if at is None else self.at(at)

    @step
    def _hours(self, hours: str, minute: int | Iterable[int]) -> None:
        minutes = minute if isinstance(minute, int | str) else ",".join(map(str, minute))
        self._repeat(cron.normalise(f"{minutes} {hours} * * *"))

    @step
    def _dates(self, day: int | str, month: int | str) -> None:
        self._repeat("{at}" + cron.normalise(f"0 0 {day} {month} *").removeprefix("0 0"))

    def _repeat(self, period: str | int, weekday: tuple[int, ...] = (), since: date | None = None) -> None:
        if self._frequency not in (None, _Frequency(period, weekday, since)):
            raise BadInput("It has two frequencies. Keep one, and narrow it with at(), days() or between().")
        self._frequency = _Frequency(period, weekday, since)


def timing_of(layers: Sequence[Times], default_zone: str) -> Timing:
    """Combine an entry's times with those of its groups. The entry comes first, and the nearest setting wins."""
    frequency, at = _frequency_of(layers)
    period = frequency.period
    days = tuple(sorted(next((each._days for each in layers if each._days), frequency.weekday)))
    # The day of a weekly entry is its frequency, like the date of a monthly one, and rules out no other day.
    open_days = () if frequency.weekday else days
    if isinstance(period, str):
        period = period.replace("{at}", f"{at.minute} {at.hour}")
        minute, hour, day, month, weekday = period.split()
        if days and day == weekday == "*":  # elsewhere cron would take either day, where both are meant
            listed = "1-5" if days == (1, 2, 3, 4, 5) else ",".join(map(str, days))
            period, days = f"{minute} {hour} * {month} {listed}", ()
    zone = next((each._timezone for each in layers if each._timezone), frequency.zone or default_zone)
    return Timing(
        period,
        zone,
        days,
        tuple(sorted(window for each in layers for window in each._between)),
        tuple(sorted(window for each in layers for window in each._unless_between)),
        open_days,
        intervals.origin(int(period), frequency.since, parse_zone(zone), at) if frequency.since else None,
    )


def _frequency_of(layers: Sequence[Times]) -> tuple[_Frequency, time]:
    at = next((each._at for each in layers if each._at is not None), None)
    for depth, layer in enumerate(layers):
        if frequency := layer._frequency or (_DAILY if layer._daily_unless_told else None):
            if not frequency.takes_at and any(each._at is not None for each in layers[: depth + 1]):
                raise BadInput("Its frequency has times of its own, so at() contradicts it.")
            return frequency, at or time()
    if at is None:
        raise BadInput("It has no frequency. Add one, such as hourly() or daily_at('09:00').")
    return _DAILY, at


def _window(start: TimeOfDay, end: TimeOfDay) -> Window:
    first, last = parse_time(start), parse_time(end)
    return first.hour * 60 + first.minute, last.hour * 60 + last.minute
