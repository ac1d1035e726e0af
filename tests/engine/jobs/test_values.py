"""Arguments arrive as they were given, and equal keys are one key."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from fractions import Fraction
from ipaddress import ip_address, ip_network
from itertools import count
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from dateutil import tz
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, Secret, SecretStr, field_validator
from sqlalchemy import select

from taskflow import RunFailed, job
from taskflow.base.errors import BadInput
from taskflow.database import reading
from taskflow.jobs.values.codec import Codec
from taskflow.jobs.values.pickling import unpickled
from taskflow.ledger.tables import runs
from taskflow.worker.inline import run_in_caller

BERLIN = ZoneInfo("Europe/Berlin")
names = (f"echo{number}" for number in count())


class Colour(Enum):
    RED = "red"


class Level(IntEnum):
    ONE = 1


class Order(BaseModel):
    order_id: int = Field(alias="orderId")
    placed: datetime | None = None


@dataclass(frozen=True)
class Point:
    x: float
    label: str


class Pair(NamedTuple):
    left: date
    right: bytes


def arriving(kind, value):
    arrived = []

    def echo(value):
        arrived.append(value)

    echo.__annotations__ = {"value": kind}
    run_in_caller(job(next(names))(echo).dispatch(value))
    return arrived[0]


numbers = st.floats(allow_nan=False)
aware = st.datetimes(*map(datetime.fromisoformat, ("1980-01-01", "2100-01-01")), timezones=st.timezones())
HASHABLE = [
    (int, st.integers()),
    (float, numbers),
    (bool, st.booleans()),
    (str, st.text()),
    (bytes, st.binary()),
    (Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
    (UUID, st.uuids()),
    (date, st.dates()),
    (time, st.times()),
    (timedelta, st.timedeltas(timedelta(days=-9999), timedelta(days=9999))),
    (datetime, st.datetimes() | aware),
    (Colour, st.just(Colour.RED)),
    (Literal["a", 2], st.sampled_from(["a", 2])),
    (PurePosixPath, st.just(PurePosixPath("a/b c"))),
    (Point, st.builds(Point, numbers, st.text())),
    (Pair, st.builds(Pair, st.dates(), st.binary())),
]
OTHERS = [
    (Order, st.builds(Order, orderId=st.integers(), placed=st.none() | aware)),
    (SecretStr, st.builds(SecretStr, st.text())),
    *((frozenset[kind], st.frozensets(values, max_size=3)) for kind, values in HASHABLE),
]


def containers(inner):
    return st.one_of(
        inner.map(lambda one: (list[one[0]], st.lists(one[1], max_size=3))),
        inner.map(lambda one: (dict[str, one[0]], st.dictionaries(st.text(), one[1], max_size=3))),
        inner.map(lambda one: (dict[int, one[0]], st.dictionaries(st.integers(), one[1], max_size=3))),
        inner.map(lambda one: (one[0] | None, st.none() | one[1])),
        st.tuples(inner, inner).map(lambda two: (tuple[two[0][0], two[1][0]], st.tuples(two[0][1], two[1][1]))),
    )


@settings(max_examples=200)
@given(st.recursive(st.sampled_from(HASHABLE + OTHERS), containers, max_leaves=4), st.data())
def test_generated_value_of_an_annotated_type_arrives_equal(typed, data):
    kind, values = typed
    value = data.draw(values)
    arrived = arriving(kind, value)
    assert (arrived, type(arrived)) == (value, type(value))


@pytest.mark.parametrize("kind", [list[float], Any])
def test_numbers_that_json_lacks_arrive(kind):
    assert str(arriving(kind, [float("inf"), float("-inf"), float("nan")])) == "[inf, -inf, nan]"


@pytest.mark.parametrize("fold", [0, 1])
def test_time_of_a_repeated_hour_keeps_its_zone_and_its_reading(fold):
    given = datetime(2027, 10, 31, 2, 30, tzinfo=BERLIN, fold=fold)
    order = arriving(Order, Order(orderId=7, placed=given))
    for arrived in (arriving(datetime, given), order.placed):
        assert (arrived.tzinfo, arrived.isoformat()) == (BERLIN, given.isoformat())
    assert order.order_id == 7


@pytest.mark.parametrize(
    "equal",
    [
        (1, 1.0, True, Decimal("1.00"), Fraction(2, 2), Level.ONE),
        (0.5, Decimal("0.50"), Fraction(1, 2)),
        (0.0, -0.0),
        ({"a": 1, "b": 2}, {"b": 2.0, "a": 1}),
        ({8, 0}, {0, 8}, frozenset({0.0, 8})),
        ((date(2027, 1, 1), b"x"), Pair(date(2027, 1, 1), b"x")),
        (datetime(2027, 1, 1, 12, tzinfo=UTC), datetime(2027, 1, 1, 13, tzinfo=BERLIN)),
        (Point(1, "a"), Point(1.0, "a")),
        (deque([1]), deque([1.0])),
        (SimpleNamespace(a=1, b=2), SimpleNamespace(b=2.0, a=1)),
        (time(9, tzinfo=UTC), time(10, tzinfo=timezone(timedelta(hours=1)))),
        pytest.param((b"a", memoryview(b"a")), id="memoryview"),
    ],
    ids=str,
)
def test_equal_keys_are_one_key_however_they_print(equal):
    work = job("work")(lambda: None)
    assert len({work.using(unique=key).dispatch() for key in equal}) == 1


def test_unequal_keys_stay_apart_and_one_without_a_spelling_is_refused():
    work = job("work")(lambda: None)
    keys = [0, False + 1, 0.1, Decimal("0.1"), (1, 2), [1, 2], ("1, 2",), ("1", 2), 2**53, 2**53 + 1]
    assert len({work.using(unique=key).dispatch() for key in keys}) == len(keys)
    with pytest.raises(BadInput, match="prints as its address"):
        work.using(unique=object())


class Size(StrEnum):
    BIG = "big"


class Patch(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")
    name: str | None = None
    size: Size | str = "small"


class Swapped(BaseModel):
    id: int = Field(alias="orderId")
    customer: int = Field(alias="id")


class Rush(Order):
    fee: int = 1


class Hidden(BaseModel):
    note: str = Field("", exclude=True)


class Tagged(BaseModel):
    tags: list[str]

    @field_validator("tags", mode="before")
    @classmethod
    def split(cls, text):
        return text.split(",")


@dataclass
class Doubled:
    amount: int

    def __post_init__(self):
        self.amount *= 2


@dataclass
class Login:
    password: str = field(repr=False)


def stored_key(run_id):
    with reading() as db:
        return db.scalar(select(runs.c.unique_key).where(runs.c.id == run_id))


def test_model_knows_which_fields_were_set_wherever_it_is():
    patch = Patch(name="a", more=1)
    [[in_a_set]] = arriving(dict[str, frozenset[Patch]], {"k": frozenset({patch})}).values()
    for arrived in (arriving(Patch, patch), arriving(list[Patch], [patch])[0], in_a_set):
        assert arrived.model_dump(exclude_unset=True) == {"name": "a", "more": 1}


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (time, time(9, tzinfo=BERLIN)),
        (list[time], [time(9), time(9, tzinfo=BERLIN)]),
        (Size | str, Size.BIG),
        (dict[Size | str, set[str | Size]], {Size.BIG: {Size.BIG}}),
        (Patch, Patch(size=Size.BIG)),
        (Sequence[str | bytes], ("a", b"a", b"\xff")),
        (str | PurePosixPath, PurePosixPath("/a")),
        (str | datetime, datetime(2027, 7, 1, tzinfo=BERLIN)),
        (Order | Rush, Rush(orderId=1)),
        (Swapped, Swapped(orderId=1, id=2)),
    ],
)
def test_what_json_leaves_unsaid_arrives_too(kind, value):
    assert repr(arriving(kind, value)) == repr(value)


def test_zone_from_dateutil_keeps_its_name():
    assert arriving(datetime, datetime(2027, 7, 1, tzinfo=tz.gettz("Europe/Berlin"))).tzinfo == BERLIN


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        (datetime, datetime(2027, 7, 1, tzinfo=tz.tzstr("EST5EDT")), "neither a name nor a fixed offset"),
        (Annotated[str, AfterValidator(lambda text: f"p:{text}")], "a", "run again"),
        (Doubled, Doubled(1), "value.amount would arrive changed"),
        (Tagged, Tagged(tags="a,b"), "validator that raises AttributeError"),
        (dict[tuple[int, int], int], {(1, 2): 3}, "list of pairs"),
        (Literal[Colour.RED], Colour.RED, "Annotate its class"),
        (Order, Rush(orderId=1), "Rush would arrive as Order"),
        (Hidden, Hidden(note="x"), "value.note is excluded"),
        (Secret[int], Secret[int](3), "Use SecretStr"),
    ],
)
def test_value_that_would_change_is_refused_with_what_differs(kind, value, cause):
    with pytest.raises(BadInput, match=cause):
        arriving(kind, value)


@pytest.mark.parametrize("secret", [SecretStr, lambda text: [SecretStr(text)], Login])
def test_secrets_are_keys_of_their_own_and_are_not_stored(secret):
    work = job("work")(lambda: None)
    first, again, other = (work.using(unique=secret(text)).dispatch() for text in ("hunter2", "hunter2", "hunter3"))
    assert first == again != other
    assert "hunter" not in stored_key(first)


def test_key_that_its_text_does_not_identify_is_refused():
    class User:
        def __str__(self):
            return "User"

    work = job("work")(lambda: None)
    for key in (User(), (each for each in [1]), {"a": 1}.values(), print):
        with pytest.raises(BadInput, match="cannot be a key"):
            work.using(unique=key)


def test_keys_keep_the_spelling_of_the_first_release():
    work = job("work")(lambda: None)
    keys = [UUID(int=1), date(2027, 1, 1), time(9), timedelta(1), Colour.RED, Size.BIG, PurePosixPath("/a")]
    for key in [*keys, ip_address("::1"), ip_network("10.0.0.0/8")]:
        assert stored_key(work.using(unique=key).dispatch()) == str(key)


def test_pickle_finds_an_exception_of_the_engine_in_whichever_module_it_was():
    assert unpickled(b"ctaskflow.errors\nRunFailed\n.") is RunFailed


@given(st.integers(), st.text(st.characters(max_codepoint=126)), st.booleans())
@settings(max_examples=50, deadline=None)
def test_simple_arguments_are_stored_as_any_others_would_be(number, text, flag):
    codec, values = Codec({"number": int, "text": str, "flag": Any}), {"flag": flag, "text": text, "number": number}
    assert codec.dump(values) == codec.write(codec.check(values, strict=True))
