"""What a workflow hands to a step must be the same in every pass, and stay so."""

import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import SimpleNamespace

import pytest
import requests

from taskflow import current_run, job, result_of


def handle(item):
    return item


class Cart:
    def __init__(self):
        self.items = []

    def add(self, item):
        self.items.append(item)

    @cached_property
    def size(self):
        return len(self.items)


class Counted:
    __slots__ = ("count",)


def helper(name, function):
    return current_run().step(name, function)


@pytest.mark.parametrize(
    ("take", "named"),
    [
        (lambda now, name, item, _: now.step(name, handle, item), "item"),
        (lambda now, name, item, _: now.step(name, lambda: handle(item)), "item"),
        (lambda now, name, item, _: helper(name, lambda: handle(item)), "item"),
        (lambda now, name, item, _: now.step(name, partial(handle, item=[item])), "item"),
        (lambda now, name, item, part: now.call(name, part.part(item)), "item of part"),
        (lambda now, name, item, part: now.gather(name, [part.part(item), part.part("z")]), "item of part"),
    ],
)
def test_step_that_meets_a_record_for_other_arguments_is_held(replayed, take, named):
    part = job("part")(handle)

    def flow():
        for place, item in enumerate("ab" if current_run().attempt == 1 else "ba"):
            take(current_run(), f"item-{place}", item, part)

    ended = replayed(flow)
    assert (
        ended.cause,
        ended.reason.endswith(f"'item-0' was recorded with another value for its argument {named}."),
    ) == ("held", True)


def by_argument(now):
    now.step("add", lambda basket: basket["items"].append(1), {"items": []})


def by_closure(now):
    basket = []
    now.step("add", lambda: basket.append(1))


def by_assignment(now):
    basket = 0

    def add():
        nonlocal basket
        basket += 1

    now.step("add", add)


def by_method_of_a_part(now):
    basket = Cart()
    now.step("add", basket.items.append, 1)


def by_a_local_function(now):
    basket = []

    def add():
        basket.append(1)

    now.step("add", lambda: add())


def before_raising(now):
    with suppress(Exception):
        now.step("add", lambda basket: (basket.append(1), 1 / 0), [])


@pytest.mark.parametrize(
    "body", [by_argument, by_closure, by_assignment, by_method_of_a_part, by_a_local_function, before_raising]
)
def test_step_that_changes_what_it_was_given_fails_the_run_and_names_that(replayed, body):
    ended = replayed(lambda: body(current_run()))
    assert (ended.state, "changed its argument basket" in ended.reason) == ("failed", True), ended.reason


def test_client_or_recorder_that_a_step_is_given_is_no_data(replayed):
    calls = []

    def flow():
        client = requests.Session()
        for number in range(2):
            current_run().step(
                f"call-{number}", lambda it, log: log.append(it.cookies.set("a", "b").name), client, calls
            )

    assert (replayed(flow).state, calls) == ("done", ["a", "a"])


def reads_a_cached_property(now):
    return now.step("size", lambda cart: cart.size, Cart())


def reports_a_traceback(now):
    try:
        now.step("parse", int, "x")
    except ValueError:
        now.step("report", handle, {"error": traceback.format_exc()})
    return 0


@pytest.mark.parametrize("body", [reads_a_cached_property, reports_a_traceback])
def test_step_is_not_blamed_for_what_is_no_change_of_its_own(replayed, body):
    assert result_of(replayed(lambda: body(current_run())).id, timeout=0) == 0


class Checkout:
    def __init__(self):
        self.run, self.began, self.receipt = current_run(), time.monotonic(), None

    def __call__(self, *_):
        self.receipt = "paid"


@dataclass
class Order:
    lines: list = field(default_factory=list)


@pytest.mark.parametrize(
    ("make", "take", "look"),
    [
        (Cart, lambda now, it: now.step("add", it.add, 1), lambda it: it.items == [1]),
        (Cart, lambda now, it: now.commit("add", lambda db: it.add(1)), lambda it: it.items == [1]),
        (Order, lambda now, it: now.step("add", lambda order: order.lines.append(1), it), lambda it: it.lines == [1]),
        (Checkout, lambda now, it: now.step("pay", it), lambda it: it.receipt == "paid"),
        (Counted, lambda now, it: now.step("set", setattr, it, "count", 1), lambda it: it.count == 1),
        (SimpleNamespace, lambda now, it: now.step("set", setattr, it, "count", 1), lambda it: it.count == 1),
    ],
)
def test_what_a_step_assigns_to_an_object_is_there_in_later_passes(replayed, make, take, look):
    def flow():
        take(current_run(), it := make())
        return look(it), current_run().attempt

    assert result_of(replayed(flow).id, timeout=0) == (True, 2)


def test_shared_client_that_keeps_a_count_is_neither_blamed_nor_set_back(replayed):
    clients = {"shop": Cart()}

    def flow():
        for number in range(3):
            current_run().step(f"call-{number}", clients["shop"].add, number)

    assert (replayed(flow).state, clients["shop"].items) == ("done", [0, 1, 2])


def test_command_objects_whose_order_changes_hold_the_run(replayed):
    class Send:
        def __init__(self, to):
            self.to = to

        def __call__(self):
            return self.to

    def flow():
        for place, to in enumerate("ab" if current_run().attempt == 1 else "ba"):
            current_run().step(f"mail-{place}", Send(to))

    assert replayed(flow).reason == "The step 'mail-1' makes the call that was recorded for 'mail-0'."
