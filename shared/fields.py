"""The rules for values that people type, shared by the API and the command line."""

import math
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    StringConstraints,
    ValidationError,
    WithJsonSchema,
)

from shared.addresses import normalise_address
from taskflow.clock import parse_day, parse_instant, parse_zone
from taskflow.database.schema import MAX_ID
from taskflow.hosting.logs import printable

#: A spreadsheet's cell holds 32,767 UTF-16 units.
MAX_LONG_TEXT = 32_000


def spell_time(instant: datetime) -> str:
    """As the API and the export files write it: `2026-10-28 22:00:00`, in UTC."""
    return instant.astimezone(UTC).replace(tzinfo=None).isoformat(" ", "seconds")


def first_second(when: date | datetime, zone: tzinfo) -> datetime:
    """Of a day in this zone, even one whose midnight the clocks skip or repeat. A time is its own first second."""
    return when if isinstance(when, datetime) else datetime.combine(when, time.min, zone).astimezone(UTC)


def last_second(when: date | datetime, zone: tzinfo) -> datetime:
    if isinstance(when, datetime):
        return when
    return first_second(when + timedelta(days=1), zone) - timedelta(seconds=1)


def choices_in(value: Any, choices: Sequence[str]) -> list[str]:
    """One or more of `choices`, from a list or from text with commas. Each may be typed as a `Word`."""
    typed = value.split(",") if isinstance(value, str) else value
    words = [word for word in map(_word, typed) if word != ""] if isinstance(typed, list | tuple) else []
    wrong = [word for word in words if word not in choices]
    if wrong or not words:
        problem = f", and {printable(str(wrong[0]))[:40]!r} is none of them" if wrong else ""
        raise ValueError(f"It must name one or more of {', '.join(choices)}{problem}")
    return words


def _storable(value: Any) -> Any:
    if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
        raise ValueError("It must not hold a NUL character or half of a surrogate pair")
    return value


def _plain_json(value: Any) -> Any:
    """Its depth is bounded where the body is read."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("It must not hold NaN, or a number that is too large")
    if isinstance(value, dict | list):
        for each in (*value, *value.values()) if isinstance(value, dict) else value:
            _plain_json(each)
    return _storable(value)


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("It must not be blank")
    return text


def _fits_a_cell(text: str) -> str:
    if len(text.encode("utf-16-le")) > 2 * MAX_LONG_TEXT:
        raise ValueError(f"It may have at most {MAX_LONG_TEXT:,} characters, an emoji counting as two")
    return text


def _one_line(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", text):
        raise ValueError("It must be one line, with no control characters")
    return text


def _instant(value: Any) -> datetime:
    if not isinstance(value, str | datetime):
        raise ValueError("It must be a time, as text such as 2027-03-14 07:00:00")
    return (parse_instant(value) if isinstance(value, str) else value).replace(microsecond=0)


def _day_or_instant(value: Any) -> date | datetime:
    return (isinstance(value, str) and parse_day(value)) or _instant(value)


def _not_a_day(value: Any) -> Any:
    if isinstance(value, str) and (day := parse_day(value)):
        raise ValueError(f"It needs a time of day too, as in {day}T09:00+01:00")
    return value


def _spell_day_or_time(when: date | datetime) -> str:
    return spell_time(when) if isinstance(when, datetime) else when.isoformat()


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("It must be a whole number")
    return value


def _word(value: Any) -> Any:
    return re.sub(r"[ -]+", "_", value.strip().lower()) if isinstance(value, str) else value


Storable = BeforeValidator(_storable)
#: Lets a choice be typed in any case, and with spaces: `In progress` is `in_progress`.
Word = BeforeValidator(_word)

Title = Annotated[str, StringConstraints(min_length=1, max_length=1000), Storable, AfterValidator(_not_blank)]
LongText = Annotated[str, StringConstraints(max_length=MAX_LONG_TEXT), Storable, AfterValidator(_fits_a_cell)]
Name = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200), Storable, AfterValidator(_one_line)
]
Email = Annotated[str, Field(max_length=320, examples=["ana@example.com"]), Storable, AfterValidator(normalise_address)]
Password = Annotated[str, StringConstraints(min_length=8, max_length=1000), Storable]
Zone = Annotated[
    str, Field(max_length=100, examples=["Europe/Warsaw"]), Storable, AfterValidator(lambda name: parse_zone(name).key)
]
PlainJson = Annotated[Any, AfterValidator(_plain_json)]
RowId = Annotated[int, Field(ge=1, le=MAX_ID), BeforeValidator(_not_a_bool)]
Time = Annotated[
    datetime,
    BeforeValidator(_instant),
    PlainSerializer(spell_time, when_used="json"),
    WithJsonSchema({"type": "string", "examples": ["2030-10-28 22:00:00"]}),
]
#: Where a bare date would leave the hour to a guess.
ExactTime = Annotated[Time, BeforeValidator(_not_a_day)]
#: A bare date stays a day, until `first_second` or `last_second` places it in someone's zone.
DayOrTime = Annotated[
    date | datetime,
    PlainValidator(_day_or_instant),
    PlainSerializer(_spell_day_or_time, when_used="json"),
    WithJsonSchema({"type": "string"}),
]


def problems_of(error: ValidationError) -> dict[str, list[str]]:
    """For each field, what is wrong with it, in sentences."""
    problems: dict[str, list[str]] = {}
    for each in error.errors():
        sentence = _PLAINER.get(each["type"]) or re.sub(
            r"^(Input|String) ", "It ", each["msg"].removeprefix("Value error, ")
        )
        name = printable(".".join(map(str, each["loc"]))[:100]) or "body"
        problems.setdefault(name, []).append(sentence.rstrip(".") + ".")
    return problems


def spell_problems(problems: Mapping[str, list[str]]) -> str:
    return " ".join(f"{name}: {sentences[0]}" for name, sentences in list(problems.items())[:5])


_PLAINER = {
    "missing": "It is required",
    "extra_forbidden": "There is no such field",
    "finite_number": "It is too large",
}
