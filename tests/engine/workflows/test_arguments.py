"""What a workflow hands to a step must be the same in every pass, and stay so."""

import asyncio
import traceback
from contextlib import suppress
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


def by_attribute(now):
    now.commit("add", lambda db, basket: basket.items.append(1), Cart())


def by_method(now):
    basket = Cart()
    now.step("add", basket.add, 1)


def by_method_of_a_part(now):
    basket = Cart()
    now.step("add", basket.items.append, 1)


def by_a_local_function(now):
    basket = []

    def add():
        basket.append(1)

    now.step("add", lambda: add())


def in_a_slot(now):
    now.step("add", lambda basket: setattr(basket, "count", 1), Counted())


def in_a_namespace(now):
    now.step("add", lambda basket: setattr(basket, "count", 1), SimpleNamespace())


def before_raising(now):
    with suppress(Exception):
        now.step("add", lambda basket: (basket.append(1), 1 / 0), [])


@pytest.mark.parametrize(
    "body",
    [
        by_argument,
        by_closure,
        by_assignment,
        by_attribute,
        by_method,
        by_method_of_a_part,
        by_a_local_function,
        in_a_slot,
        in_a_namespace,
        before_raising,
    ],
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


async def fills_what_another_step_reads(now):
    order, filled = {}, asyncio.Event()

    async def quick():
        order["tax"] = await now.step("tax", len, order)
        filled.set()

    await asyncio.gather(now.step("slow", lambda it, gate: gate.wait(), order, filled), quick())
    return order["tax"]


@pytest.mark.parametrize("body", [reads_a_cached_property, reports_a_traceback, fills_what_another_step_reads])
def test_step_is_not_blamed_for_what_is_no_change_of_its_own(replayed, body):
    assert result_of(replayed(lambda: body(current_run())).id, timeout=0) == 0
