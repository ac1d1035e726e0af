"""Template filters: times and numbers as a tired person wants to read them."""

import re
from datetime import datetime, timedelta

from markupsafe import Markup, escape

from taskflow import clock
from taskflow.dashboard.forms import address_of
from taskflow.schedule.spelling import local

# Not the number of a run that is said to be gone.
_RUN = re.compile(r"(?<!There is no )(?<!Forgot )\b[Rr]un ([1-9][0-9]{0,17})\b(?![.,:-][0-9]|\.\.\.)")
_TIME = re.compile(r"\b\d{4}-\d\d-\d\d|(\b|(?<=\d)T)\d\d:\d\d:\d\d(Z|[+-][\d:]+| [A-Z]{3,5}\b)?")
_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def span(length: timedelta | float) -> str:
    seconds = abs(length.total_seconds() if isinstance(length, timedelta) else length)
    for unit, size in _UNITS:
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def duration(seconds: float | None) -> str:
    """To two digits or more, for lengths that are compared."""
    if seconds is None:
        return ""
    unit, size = next((each for each in (*_UNITS, ("s", 1)) if seconds >= each[1] * 0.9995), ("ms", 0.001))
    return f"{round(seconds / size, 1 if seconds / size < 10 else 0):g} {unit}"


def percent(rate: float | None) -> str:
    """It is 0% or 100% only if it is exactly that."""
    if rate is None:
        return ""
    if 0 < rate < 0.001 or 0.999 < rate < 1:
        return "under 0.1%" if rate < 0.5 else "over 99.9%"
    return f"{round(rate * 100, 1):g}%"


def relative(instant: datetime) -> str:
    ahead = instant - clock.now()
    if abs(ahead) < timedelta(seconds=1):
        return "now"
    return f"in {span(ahead)}" if ahead > timedelta() else f"{span(ahead)} ago"


def clock_time(instant: datetime, zone: str | None = None) -> str:
    """It can be pasted into a field that reads times in that zone."""
    return f"{instant.astimezone(clock.parse_zone(zone or 'UTC')):%Y-%m-%d %H:%M:%S %Z}"


def moment(instant: datetime | None, zone: str | None = None) -> Markup:
    """`3 min ago`, and the time on the clock, which a phone could not show on hover."""
    if instant is None:
        return Markup("")
    both = '<time datetime="{}"><span class="whole">{}</span> <span class="clock">{}</span></time>'
    return Markup(both).format(clock.iso(instant), relative(instant), whole_times(clock_time(instant, zone)))


def megabytes(size: int | None) -> str:
    return f"{size / 1e6:,.0f} MB" if size else ""


def in_zone(instant: datetime, zone: str) -> Markup:
    """As the clocks of that zone show it, with UTC on hover."""
    words = whole_times(local(instant, clock.parse_zone(zone)))
    return Markup('<span title="{}">{}</span>').format(clock.iso(instant), words)


def whole_times(sentence: str) -> Markup:
    """Let a line break between a date and its time of day, and not at their hyphens."""
    whole = _TIME.sub(lambda time: f'<span class="whole">{time[0]}</span>', escape(sentence))
    return Markup(whole.replace('</span><span class="whole">', '</span><wbr><span class="whole">'))


def breakable(name: str) -> Markup:
    """Let a line break after the colons and dots of a name, and so not within its words."""
    return Markup("<wbr>").join(re.split(r"(?<=[a-z][:._/])", name))


def number(count: int | None) -> str:
    return "" if count is None else f"{count:,}"


def linked(sentence: str) -> Markup:
    """Make each `run 12` a link."""
    runs = escape(address_of("/runs"))
    return Markup(_RUN.sub(lambda run: f'<a href="{runs}/{run[1]}">{run[0]}</a>', escape(sentence)))


def code(sentence: str) -> Markup:
    """Show what stands in `backticks` as code."""
    parts = enumerate(sentence.split("`"))
    return Markup("").join(Markup("<code>{}</code>").format(part) if index % 2 else part for index, part in parts)
