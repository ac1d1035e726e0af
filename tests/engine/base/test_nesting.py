"""Values that are too deep to store are refused, wherever they are given."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import pytest

from taskflow import current_run, job, result_of, send_signal
from taskflow.base.errors import BadInput
from taskflow.base.nesting import MAX_DEPTH
from taskflow.jobs.flags import parse_flags
from tests.support.ledger import run, work_off


@dataclass
class Link:
    next: Any


def nested(depth, wrap=lambda it: [it]):
    return reduce(lambda it, _: wrap(it), range(depth), 1)


def holding_itself():
    it = {}
    it["it"] = [it, it]
    return it


TOO_MUCH = {
    "lists": lambda: nested(1000),
    "just over": lambda: nested(MAX_DEPTH + 1, lambda it: {"a": it}),
    "dataclasses": lambda: nested(1000, Link),
    "itself": holding_itself,
    "doubling": lambda: nested(60, lambda it: (it, it)),
}
REFUSAL = "nested over 100 deep|over 1,000,000 values"


@pytest.mark.parametrize("kind", TOO_MUCH)
def test_it_is_refused_as_a_key_an_argument_a_signal_or_a_result(kind):
    make = TOO_MUCH[kind]
    work = job("work", tags=["it"])(lambda it=None: make())
    limited = job("limited", concurrency=1, concurrency_key=lambda: make())(lambda: None)
    rated = job("rated", rate="1/s", rate_key=lambda: make())(lambda: None)
    done, stepped = work.dispatch(), job("flow")(lambda: current_run().step("make", make)).dispatch()
    for giving in (
        lambda: work.using(unique=make()),
        lambda: work.using(debounce=make()),
        lambda: work.dispatch(make()),
        lambda: send_signal(done, "go", make()),
        limited.dispatch,
        rated.dispatch,
    ):
        with pytest.raises(BadInput, match=REFUSAL):
            giving()
    work_off()
    assert [(run(each).state, "contains itself" in run(each).reason) for each in (done, stepped)] == [
        ("done", True),
        ("failed", True),
    ]


def test_deepest_value_that_is_allowed_works_everywhere(taskflow):
    deepest = nested(MAX_DEPTH, lambda it: {"a": it})

    @job("work", concurrency=1, concurrency_key="it", tags=["it"])
    def work(it: dict):
        return current_run().step("copy", lambda it: it, it) and current_run().wait_for("go", timeout=9)

    run_id = work.using(unique=nested(MAX_DEPTH)).dispatch(deepest)
    send_signal(run_id, "go", deepest)
    work_off()
    assert result_of(run_id) == deepest
    taskflow("runs:show", run_id)
    with pytest.raises(BadInput, match=REFUSAL):
        parse_flags(work, ["[" * 200_000 + "]" * 200_000])


@pytest.mark.parametrize("wrap", [ValueError, lambda it: {1: it}.values()])
def test_key_whose_depth_only_its_text_shows_is_refused(wrap):
    with pytest.raises(BadInput):
        job("work")(lambda: None).using(unique=nested(2000, wrap))
