"""No run is done unless its body ran."""

import asyncio
import functools
import inspect
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from taskflow import job
from taskflow.base.errors import BadInput, Refused
from taskflow.database import transaction
from taskflow.operations import control
from taskflow.worker.inline import run_in_caller
from tests.support.ledger import output, run
from tests.support.site import configure


def wrapped_by(wrapper):
    return lambda function: functools.wraps(function)(lambda: wrapper(function))


def without_wraps(function):
    return lambda: function() and None


async def body():
    await asyncio.sleep(0)
    print("ran")


def generator():
    yield


async def async_generator():
    yield


async def awaiting(function):
    await function()


async def forgetting_to_await(function):
    return function()


def ended(function):
    run_in_caller(run_id := job("work", tries=1)(function).dispatch())
    return run(run_id)


@pytest.mark.parametrize("wrapper", [lambda f: f(), lambda f: asyncio.run(f()), awaiting, forgetting_to_await])
def test_coroutine_is_run_however_a_decorator_hands_it_on(wrapper):
    done = ended(wrapped_by(wrapper)(body))
    assert (done.state, output(done.id)) == ("done", "ran\n")


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (wrapped_by(lambda f: f() and None)(body), "dropped its coroutine"),
        (without_wraps(without_wraps(body)), "dropped its coroutine"),
        (lambda: generator(), "is a generator"),
        (lambda: async_generator(), "is a generator"),
    ],
)
def test_run_whose_body_cannot_have_run_fails(function, cause):
    failed = ended(function)
    assert (failed.state, cause in failed.reason) == ("failed", True)


@pytest.mark.parametrize("function", [generator, async_generator, wrapped_by(lambda f: f() and None)(generator)])
def test_generator_is_refused_as_a_job(function):
    with pytest.raises(BadInput, match="is a generator"):
        job("work")(function)
    with pytest.raises(BadInput, match="is a generator"):
        job("work")(body).on_failure(function)


def test_async_job_dispatches_another_with_the_sync_driver():
    configure(QUEUE_CONNECTION="sync")
    inner, ids = job("inner")(body), []

    @job("outer")
    async def outer() -> None:
        ids.append(inner.dispatch())

    assert (run(outer.dispatch()).state, output(ids[0])) == ("done", "ran\n")


def test_keys_and_callbacks_may_be_async():
    called = []

    async def key(user):
        called.append(user)
        return user

    work = job("work", concurrency=1, concurrency_key=key)(lambda user: None)

    @work.on_cancel
    async def cancelled(db):
        called.append("cancelled")

    run_id = work.dispatch("ana")
    with transaction() as db:
        control.cancel(db, run_id)
    assert (called[0], called[-1]) == ("ana", "cancelled")


def test_run_waits_for_the_future_that_a_decorator_returns():
    with ThreadPoolExecutor(1) as pool:
        done = ended(wrapped_by(pool.submit)(body))
        assert (done.state, output(done.id)) == ("done", "ran\n")
        run_in_caller(run_id := job("broken", tries=1)(wrapped_by(pool.submit)(lambda: 1 / 0)).dispatch())
    assert run(run_id).reason.startswith("ZeroDivisionError")


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_job_that_calls_an_async_job_and_never_awaits_it_fails():
    inner = job("inner")(body)
    assert "never awaited" in ended(lambda: inner() and None).reason


class Greeter:
    async def __call__(self, name: bytes, greeting: str = "hello") -> None:
        print(greeting, name)


@pytest.mark.parametrize("function", [Greeter(), functools.partial(Greeter(), greeting="hello")])
def test_callable_object_or_partial_is_a_job(function):
    run_in_caller(run_id := job("work")(function).dispatch(b"ana"))
    assert output(run_id) == "hello b'ana'\n"


def test_wrapper_that_takes_no_names_is_refused():
    with pytest.raises(BadInput, match=r"must take \*\*kwargs"):
        job("work")(functools.wraps(lambda number: None)(lambda *args: None))


def test_decorator_that_supplies_an_argument_is_told_what_it_needs():
    def query(connection, number: int = 1):
        print(connection, number)

    wrapper = functools.wraps(query)(lambda *args, **kwargs: query("connected", *args, **kwargs))
    unfit = job("unfit")(wrapper)
    with pytest.raises(BadInput, match="__signature__"):
        unfit.dispatch(number=2)
    run_in_caller(run_id := unfit.dispatch(2))
    assert "Its decorator must pass on" in run(run_id).reason

    wrapper.__signature__ = inspect.signature(functools.partial(query, None))
    run_in_caller(run_id := job("fit")(wrapper).dispatch(2))
    assert output(run_id) == "connected 2\n"


def test_task_does_not_block_the_loop_for_a_lock_that_another_task_holds_on_sqlite():
    other = job("other")(lambda: None)

    async def holding():
        with transaction():
            other.dispatch()
            await asyncio.sleep(0)

    async def dispatching():
        with pytest.raises(Refused, match="Another task is awaiting"):
            other.dispatch()

    async def both() -> None:
        await asyncio.gather(holding(), dispatching())

    began = time.monotonic()
    assert ended(both).state == "done"
    assert time.monotonic() - began < 10
