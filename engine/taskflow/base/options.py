"""The options of a job or a dispatch, each checked where it is given."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from numbers import Integral, Real
from typing import Self

from taskflow.base.errors import BadInput

MAX_SECONDS = 10 * 366 * 86400
MAX_TAGS = 20
MAX_KEY = 255
Duration = float | timedelta
_UNITS = {"day": 86400, "hour": 3600, "minute": 60, "s": 1}
_PERIODS = _UNITS | {"d": 86400, "h": 3600, "hr": 3600, "m": 60, "min": 60, "sec": 1, "second": 1}


@dataclass(frozen=True)
class Rate:
    """At most `starts` attempts start in any window of `seconds`."""

    starts: int
    seconds: int

    @classmethod
    def parse(cls, text: str) -> Self:
        typed = str(text).lower().replace(" ", "")
        match = re.fullmatch(r"([1-9]\d{0,8})(?:/|per)([1-9]\d{0,4})?([a-z]+?)s?", typed)
        if not match or match[3] not in _PERIODS:
            raise BadInput(f'rate must read like "10/s", "100/minute" or "5/30s", not {text!r}.')
        return cls(int(match[1]), int(match[2] or 1) * _PERIODS[match[3]])

    def __str__(self) -> str:
        """In the largest unit that divides its window."""
        unit = next(name for name, length in _UNITS.items() if self.seconds % length == 0)
        if (units := self.seconds // _UNITS[unit]) == 1:
            return f"{self.starts}/{unit}"
        return f"{self.starts}/{units}s" if unit == "s" else f"{self.starts}/{units} {unit}s"


def queue_name(name: str) -> str:
    name = str(name).strip().lower()
    if not re.fullmatch(r"[a-z_][a-z0-9._-]{0,63}", name):
        raise BadInput(f"{name[:80]!r} is not a queue name: use up to 64 letters, digits, dots, - and _.")
    return name


def refuse_unknown(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise BadInput(f"there is no option {name}. There are: {', '.join(known)}.")


def count(option: str, value: int) -> int:
    if type(value) is not int or not 1 <= value <= 1_000_000:
        raise BadInput(f"{option} must be a whole number from 1 to 1,000,000, not {value!r}.")
    return value


def seconds(option: str, value: Duration, *, least: float = 0) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, Real) or not least <= number <= MAX_SECONDS:
        raise BadInput(f"{option} must be a number of seconds or a timedelta, from {least} to ten years: {value!r}")
    return number if type(number) is int else float(number)


def flag(option: str, value: bool) -> bool:
    if type(value) is not bool:
        raise BadInput(f"{option} must be True or False, not {value!r}.")
    return value


def size(option: str, value: int | str) -> int:
    """In bytes. Text needs its unit, since 400 could mean anything."""
    number = value if type(value) is int else 0
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([kmgt])(i?)b?", str(value).strip().lower()):
        number = int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))
    if not 10**6 <= number <= 10**15:
        raise BadInput(f'{option} must be a size with its unit, such as "400MB" or "2GiB", from 1 MB: {value!r}')
    return number


def priority(value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not -100 <= value <= 100:
        raise BadInput(f"priority must be a whole number from -100 to 100, not {value!r}.")
    return int(value)


def instant(option: str, value: datetime) -> datetime:
    if not isinstance(value, datetime) or value.utcoffset() is None or not 1900 <= value.year < 9000:
        raise BadInput(f"{option} must be a datetime with a time zone, from 1900 to 8999, not {value!r}.")
    return value.astimezone(UTC)


def tags(given: Iterable[str]) -> tuple[str, ...]:
    listed = [given] if isinstance(given, str) else list(given)
    if len(listed) > MAX_TAGS or not all(isinstance(each, str) for each in listed):
        raise BadInput(f"tags must be a list of up to {MAX_TAGS} strings.")
    return tuple(key("A tag", each.strip()) for each in listed)


def queue_weights(words: Iterable[str]) -> dict[str, int]:
    """Read `high:3,low`, with commas or spaces. A queue with no weight has 1."""
    weights = {}
    for word in re.sub(r"\s*:\s*", ":", " ".join(words)).replace(",", " ").split():
        name, colon, weight = word.partition(":")
        if colon and not re.fullmatch(r"[1-9][0-9]{0,3}", weight):
            raise BadInput(f"{word[:80]!r}: a queue's weight is a whole number from 1 to 9999, as in high:3.")
        weights[queue_name(name)] = int(weight or 1)
    return weights


def backoff(value: Duration | Sequence[Duration]) -> list[float]:
    """The waits after the first failure, the second and so on. The last one repeats."""
    waits = list(value) if isinstance(value, list | tuple) else [value]
    return [seconds("backoff", wait) for wait in waits] or [0]  # type: ignore[arg-type]


def key(option: str, text: str) -> str:
    if not text.isprintable() or not 1 <= len(text) <= MAX_KEY:
        raise BadInput(f"{option} must be 1 to {MAX_KEY} printable characters.")
    return text


def signal_name(name: str) -> str:
    return key("A signal's name", str(name).strip().lower())


def address(text: str) -> str:
    """An operator's, which may be as local as `root@localhost`. The mail server has the last word."""
    if not text.isprintable() or not re.fullmatch(r"[^@\s<>,;]{1,64}@\w([\w.-]{0,253}\w)?", text):
        raise BadInput(f"{text[:80]!r} is not a mail address.")
    return text.lower()
