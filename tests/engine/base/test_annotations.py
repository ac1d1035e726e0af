"""Annotations that name what exists only for the type checker."""

import sys
from datetime import date
from decimal import Decimal
from types import ModuleType

import pytest

from taskflow import result_of
from taskflow.jobs.arguments import BadArguments
from taskflow.jobs.flags import parse_flags
from taskflow.schedule import schedule
from tests.support.ledger import output, run, work_off

PRELUDE = """
import functools, os, queue
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, Optional, TypedDict
from taskflow import current_run, job
from taskflow.schedule import schedule
if TYPE_CHECKING:
    import numpy as np
    from shop import Color, Gt, Missing
"""
DEFERRED = pytest.param("", marks=pytest.mark.skipif(sys.version_info < (3, 14), reason="It needs Python 3.14."))


@pytest.fixture(params=["from __future__ import annotations", DEFERRED], ids=["text", "deferred"])
def define(request, monkeypatch):
    def define(source):
        monkeypatch.setitem(sys.modules, "annotated", module := ModuleType("annotated"))
        exec(request.param + PRELUDE + source, vars(module))
        return module

    return define


def test_only_what_cannot_be_resolved_is_plain_json(define):
    day, plain = date(2027, 1, 4), {"a": [1]}
    given = {
        "Missing": plain,
        "date": day,
        "list[Missing]": [plain],
        "Missing | None": plain,
        "Optional[Missing[int]]": None,
        "np.typing.NDArray[np.float64]": [1.5],
        "tuple[date, Missing]": (day, plain),
        "Annotated[date, Gt(0)]": day,
        "Literal[Color.RED]": "red",
        "os.nothing": plain,
        "Line": None,
        "Row": {"day": day, "it": plain},
        "Pair": None,
    }
    types = "".join(f"{head}:\n    day: date\n    it: Missing\n" for head in HEADS)
    parameters = ", ".join(f"p{place}: {each}" for place, each in enumerate(given))
    code = define(f"{types}@job('work')\ndef work({parameters}): ...")
    given |= {"Line": code.Line(day, plain), "Pair": code.Pair(day, plain)}
    arguments, signature = {f"p{place}": each for place, each in enumerate(given.values())}, code.work.signature

    assert signature.load(signature.dump(arguments)) == arguments
    with pytest.raises(BadArguments, match="p2: Input should be a valid list"):
        signature.dump({"p2": 1})
    with pytest.raises(BadArguments, match=r"Decimal would arrive as str.*TYPE_CHECKING"):
        signature.dump({"p0": Decimal(1)})


HEADS = ("@dataclass\nclass Line", "class Row(TypedDict)", "class Pair(NamedTuple)")
EVERYWHERE = """
def price(it: Missing) -> tuple[date, Missing]:
    return "2027-01-04", it

def key(it: Missing) -> Missing:
    return it

@job("work", concurrency=1, concurrency_key=key)
def work(it: Missing) -> list[Missing]:
    return current_run().step("price", functools.partial(price, it))

@work.on_failure
def failed(error: Missing, it: Missing) -> Missing: ...

@work.on_cancel
def cancelled(db: Missing) -> None: ...

def tell(output: Missing) -> Missing: ...
def is_open(now: Missing = None) -> Missing: ...
schedule.call(key, it=1).hourly().when(is_open).on_success(tell)

def greet(word: str, day: date, it: Missing = None) -> date:
    print(word, repr(day))
    return day.isoformat()

greeting = job("greet")(functools.partial(greet, "Hello"))
"""


def test_results_steps_hooks_entries_partials_and_flags_take_them_too(define):
    code, day = define(EVERYWHERE), date(2027, 1, 4)
    worked, greeted = code.work.dispatch({"a": 1}), code.greeting.dispatch(day)
    work_off()

    assert (run(worked).reason, result_of(worked)) == (None, [day, {"a": 1}])
    assert (output(greeted), result_of(greeted)) == (f"Hello {day!r}\n", day)
    assert schedule.entries()["key"].after[0][2] is True
    assert [parse_flags(code.work, [each])["it"] for each in ('{"a": 1}', "7", "text")] == [{"a": 1}, 7, "text"]
