"""Async steps and waits that run at the same time."""

import asyncio
import threading
import time
from contextlib import suppress

import pytest

from taskflow import Postpone, current_run, job, result_of, send_signal
from taskflow.jobs.workflow import sequencer
from taskflow.worker.inline import run_in_caller
from tests.support.jobs import create_effects, effects, write_effect
from tests.support.ledger import all_runs, one_attempt, run, work_off


@pytest.fixture
def after_a_wait(time_passes):
    """What the function gave in each pass of a workflow that then sleeps."""

    def after_a_wait(function):
        seen = []

        @job("flow", tries=1)
        async def flow():
            seen.append(await function(current_run()))
            await current_run().sleep("nap", 60)

        run_id = flow.dispatch()
        time_passes(minutes=2)
        assert run(run_id).state == "done", run(run_id).reason
        return seen

    return after_a_wait


async def never():
    await asyncio.Event().wait()


def test_steps_end_in_the_order_in_which_they_first_did(after_a_wait):
    async def in_turn(letter, ended):
        while "dcba".index(letter) > len(ended):
            await asyncio.sleep(0)
        ended.append(letter)
        return letter

    ended = []

    async def race(now):
        steps = [now.step(each, lambda each=each: in_turn(each, shared())) for each in "abcd"]
        return "".join([await each for each in asyncio.as_completed(steps)])

    def shared():
        return ended

    assert after_a_wait(race) == ["dcba"] * 2


async def loser(now):
    tasks = [asyncio.create_task(now.step("slow", never)), asyncio.create_task(now.step("quick", int))]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    tasks[0].cancel()
    await asyncio.wait(tasks)
    return [each.cancelled() for each in tasks]


async def never_begun(now):
    task = asyncio.create_task(now.step("slow", never))
    task.cancel()
    await asyncio.wait([task])
    return task.cancelled()


async def out_of_time(now):
    with suppress(TimeoutError):
        async with asyncio.timeout(0.05):
            return await now.step("slow", never)
    return "timed out"


async def late(now):
    gate = asyncio.Event()
    task = asyncio.create_task(now.step("slow", gate.wait))
    done, _ = await asyncio.wait([task], timeout=0.05)
    gate.set()
    return len(done), await task


async def beside_a_thread(now):
    """The first step to end is reached late."""
    gate, order = asyncio.Event(), []

    async def first():
        await asyncio.to_thread(time.sleep, 0.05)
        order.append(await now.step("first", str, "first"))
        gate.set()

    async def second():
        order.append(await now.step("second", gate.wait))

    await asyncio.gather(first(), second())
    return order


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (loser, [True, False]),
        (never_begun, True),
        (out_of_time, "timed out"),
        (late, (0, True)),
        (beside_a_thread, ["first", True]),
    ],
)
def test_race_ends_the_same_way_in_every_pass(after_a_wait, function, expected):
    assert after_a_wait(function) == [expected] * 2


def test_pass_that_does_not_cancel_what_an_earlier_one_did_is_held(time_passes):
    @job("flow")
    async def flow():
        async with asyncio.timeout(None):
            await (out_of_time if current_run().attempt == 1 else lambda now: now.step("slow", never))(current_run())
        await current_run().sleep("nap", 60)

    run_id = flow.dispatch()
    time_passes(minutes=2)
    assert (run(run_id).cause, "An earlier pass cancelled the step 'slow'" in run(run_id).reason) == ("held", True)


@pytest.fixture
def first_of():
    part = job("part")(lambda: "part")

    @job("flow", tries=1)
    async def flow(part_delay: int):
        now = current_run()
        waits = {
            "signal": now.wait_for("go"),
            "sleep": now.sleep("nap", 100),
            "other": now.call("other", part.using(delay=9999).part()),
            "part": now.call("call", part.using(delay=part_delay).part()),
        }
        tasks = {asyncio.create_task(each): name for name, each in waits.items()}
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for each in pending:
            each.cancel()
        await now.sleep("after", 10_000)
        return [tasks[each] for each in done]

    return flow


def test_first_of_several_waits_wakes_the_run_and_the_parts_of_the_others_are_cancelled(first_of, time_passes):
    by_signal, by_sleep, by_part = first_of.dispatch(999), first_of.dispatch(999), first_of.dispatch(50)
    time_passes(seconds=10)
    assert [word in run(by_signal).reason for word in ("signal 'go'", "Sleeps", "parts of 'call'")] == [True] * 3
    assert send_signal(by_signal, "go")
    time_passes(seconds=100)
    assert not send_signal(by_sleep, "go")
    time_passes(hours=3)
    assert list(map(result_of, (by_signal, by_sleep, by_part))) == [["signal"], ["sleep"], ["part"]]
    assert sorted(each.state for each in all_runs(job="part")) == ["cancelled"] * 5 + ["done"]


def test_of_two_waits_that_are_over_when_a_worker_comes_the_earlier_wins(database, first_of, worker):
    run_id = first_of.dispatch(0)
    one_attempt(run_id)
    one_attempt(min(all_runs(job="part"), key=lambda each: each.run_at).id)
    send_signal(run_id, "go")
    worker.work()
    worker.end_the_wait(run_id)
    worker.work()
    assert result_of(run_id, timeout=0) == ["part"]


@pytest.mark.parametrize("slow", [lambda: asyncio.to_thread(time.sleep, 0.1), lambda: asyncio.sleep(0.1)])
def test_step_after_slow_work_beside_a_wait_is_not_held_back_by_it(shop, monkeypatch, slow):
    monkeypatch.setattr(sequencer, "TIMER_SECONDS", 0)

    @job("flow")
    async def flow():
        answer = asyncio.create_task(current_run().wait_for("approved"))
        await slow()
        await current_run().step("ask", shop.do, "ask")
        return await answer

    one_attempt(run_id := flow.dispatch())
    assert (run(run_id).state, shop.calls) == ("suspended", ["ask"])


def test_wait_under_a_timeout_of_asyncios_is_refused(monkeypatch):
    monkeypatch.setattr(sequencer, "TIMER_SECONDS", 0)

    @job("flow")
    async def flow():
        return await asyncio.wait_for(current_run().wait_for("go"), 3600)

    one_attempt(run_id := flow.dispatch())
    assert "beside a sleep or a timeout of asyncio's" in run(run_id).reason


def test_stopped_pass_is_not_taken_for_a_result_and_the_step_beside_it_is_recorded(shop):
    shop.broken["charge"], gate, seen = Postpone("429", seconds=0), asyncio.Event(), []

    async def mail():
        await gate.wait()
        return shop.do("mail")

    @job("flow")
    async def flow():
        steps = current_run().step("mail", mail), current_run().step("charge", lambda: gate.set() or shop.do("charge"))
        seen.append(await asyncio.gather(*steps, return_exceptions=True))

    one_attempt(run_id := flow.dispatch())
    shop.broken.clear()
    one_attempt(run_id)
    assert (seen, sorted(shop.calls)) == ([["mail", "charge"]], ["charge", "charge", "mail"])


def test_failure_in_a_task_that_nothing_has_awaited_yet_takes_the_jobs_tries(shop):
    @job("flow", tries=2)
    async def flow():
        now = current_run()
        side = asyncio.create_task(now.step("flaky", lambda: 1 / (shop.calls.count(shop.do("flaky")) - 1)))
        for name in ("one", "two"):
            await now.step(name, asyncio.sleep, 0.01)
        return await side

    run_in_caller(run_id := flow.dispatch())
    assert result_of(run_id, timeout=0) == 1


def test_set_that_wait_gives_iterates_alike_in_every_pass(after_a_wait):
    async def names(now):
        done, _ = await asyncio.wait([asyncio.create_task(now.step(each, str, each)) for each in "abcdefghij"])
        return [each.result() for each in done]

    first, second = after_a_wait(names)
    assert first == second


def test_tasks_that_take_their_turns_in_another_order_hold_the_run(time_passes):
    @job("flow")
    async def flow():
        now, gate = current_run(), asyncio.Lock()

        async def one(name):
            async with gate:
                await now.step(name, int)

        await asyncio.gather(*map(one, "ab" if now.attempt == 1 else "ba"))
        await now.sleep("nap", 5)

    run_id = flow.dispatch()
    time_passes(seconds=30)
    assert (run(run_id).cause, "'a' came before 'b' in an earlier pass" in run(run_id).reason) == ("held", True)


def test_commit_that_is_cancelled_writes_nothing(postgres):
    create_effects()
    begun, cancelled = threading.Event(), threading.Event()

    def write(db):
        write_effect(db)
        begun.set()
        cancelled.wait(30)

    @job("flow")
    async def flow():
        task = asyncio.create_task(current_run().commit("write", write))
        await asyncio.to_thread(begun.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()
        return await current_run().step("fallback", str, "fell back")

    run_in_caller(run_id := flow.dispatch())
    assert (result_of(run_id, timeout=0), effects()) == ("fell back", [])


def test_step_that_a_deploy_adds_before_others_holds_no_later_pass(time_passes):
    @job("flow")
    async def flow():
        now = current_run()
        if now.attempt > 1:
            await now.step("added", str)
        await asyncio.gather(now.step("a", int, 1), now.step("b", int, 2))
        for name in ("first", "second"):
            await now.sleep(name, 5)

    run_id = flow.dispatch()
    time_passes(seconds=30)
    assert run(run_id).state == "done"


def test_step_that_the_attempts_own_end_cuts_short_is_not_recorded_as_cancelled():
    async def slow_at_first():
        await asyncio.sleep(600 if current_run().attempt == 1 else 0)
        return "done"

    async def flow():
        try:
            return await current_run().step("slow", slow_at_first)
        finally:
            await current_run().step("tidy", asyncio.sleep, 0)

    run_id = job("timed", timeout=1, backoff=0)(flow).dispatch()
    work_off()
    assert (run(run_id).state, run(run_id).attempt) == ("done", 2)
