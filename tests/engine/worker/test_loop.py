"""The runner for async jobs, with its real threads and loop."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from taskflow import current_run, job
from taskflow.base.tasks import call_on_the_loop
from taskflow.jobs.attempt import Attempt
from taskflow.ledger.claims import Ending, Outcome
from taskflow.worker.runners import helpers
from taskflow.worker.runners.loop import HELPERS, LoopRunner
from tests.support.ledger import claim
from tests.support.waiting import wait_for


@pytest.fixture
def runner():
    runner = LoopRunner(threads=1, async_runs=100, on_room=lambda: None)
    yield runner
    runner.helpers.close()


@pytest.fixture
def start(runner):
    def start(function):
        attempt = Attempt(claim(job(f"job-{time.monotonic_ns()}")(function).dispatch()), lambda _: None)
        runner.start(attempt, lambda _: None)
        return attempt

    return start


@pytest.fixture
def go_on():
    yield (event := threading.Event())
    event.set()


def test_attempt_is_over_before_the_next_task_can_block_the_loop(start, go_on):
    waiting, together = [], asyncio.Event()

    async def wait_for_the_other() -> None:
        waiting.append(current_run().id)
        await together.wait()
        if current_run().id == waiting[1]:
            go_on.wait(60)

    async def release() -> None:
        together.set()

    first = start(wait_for_the_other)
    wait_for(lambda: waiting)
    start(wait_for_the_other)
    wait_for(lambda: len(waiting) == 2)
    start(release)
    assert wait_for(lambda: first.outcome, seconds=20).ending is Ending.DONE


def test_helper_that_blocks_holds_up_no_other_turn(go_on):
    few, taken = helpers.Helpers(3, 3), []
    for number in range(2):
        few.submit(lambda _: go_on.wait(60))
        few.submit(lambda _, number=number: taken.append(number))
    wait_for(lambda: len(taken) == 2)
    go_on.set()
    few.close()
    assert sorted(taken) == [0, 1]


def test_loop_is_woken_for_whatever_any_thread_hands_it():
    def hand_over(_):
        for _ in range(200):
            call_on_the_loop((called := threading.Event()).set)
            if not called.wait(30):
                return False
        return True

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(hand_over, range(4)))


def test_wait_for_a_helper_is_not_the_runs_time_and_brings_more_helpers(runner, start, go_on, monkeypatch):
    returning = threading.Event()

    async def innocent() -> None:
        await asyncio.to_thread(returning.wait, 60)

    attempt = start(innocent)
    wait_for(lambda: attempt.has_started)
    due = attempt.overdue_at
    for _ in range(HELPERS):
        runner.helpers.submit(lambda _: go_on.wait(60))
    returning.set()
    wait_for(lambda: attempt.overdue_at > due)
    attempt.end_if_overdue(due + 1)
    monkeypatch.setattr(helpers, "BLOCKED_SECONDS", 0)
    runner.tend(15)
    assert wait_for(lambda: attempt.outcome, seconds=20).ending is Ending.DONE


def test_runs_on_a_loop_that_an_ended_job_blocks_go_back(runner, start, go_on):
    async def sleep() -> None:
        await asyncio.sleep(600)

    async def block() -> None:
        go_on.wait(60)

    innocent = start(sleep)
    wait_for(lambda: innocent.has_started)
    blocker = start(block)
    assert wait_for(lambda: f"run {blocker.id} blocks" in (runner.tend(0.01) or ""))
    assert innocent.outcome is None, "not while the other has time left"
    blocker.end(Outcome(Ending.FAILED, "Timed out"))
    assert wait_for(lambda: runner.tend(0.01) and innocent.outcome).ending is Ending.HANDED_BACK


def test_workflows_records_do_not_wait_for_the_users_threads(start, go_on):
    async def take_every_thread() -> None:
        await asyncio.gather(*(asyncio.to_thread(go_on.wait, 60) for _ in range(40)))

    async def flow() -> None:
        await current_run().step("quick", asyncio.sleep, 0)

    greedy = start(take_every_thread)
    wait_for(lambda: greedy.has_started)
    attempt = start(flow)
    assert wait_for(lambda: attempt.outcome, seconds=20).ending is Ending.DONE
