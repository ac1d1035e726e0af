"""A run starts with the first of the user's code, and only while its claim is recent."""

import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from taskflow import job
from taskflow.base.calling import call
from taskflow.database import transaction
from taskflow.ledger.claims import Ending
from taskflow.ledger.pauses import MAINTENANCE, clear_pause, set_pause
from taskflow.schedule import operations, schedule
from taskflow.worker.runners import shut_down
from tests.support.ledger import attempts, claim, end, run
from tests.support.waiting import wait_for


def pause(worker):
    with transaction() as db:
        set_pause(db, MAINTENANCE)
    worker.stand_still()


@contextmanager
def waiting_for_the_loop(worker, message):
    """Its thread has checked its claim, and another job holds up the loop until the block ends."""
    holding, done = threading.Event(), threading.Event()

    async def hold():
        holding.set()
        done.wait(60)

    threads = [threading.Thread(target=call, args=(hold,)), threading.Thread(target=worker.execute, args=(message,))]
    threads[0].start()
    holding.wait(60)
    threads[1].start()
    wait_for(lambda: message.args[0]._stop)
    yield
    done.set()
    for thread in threads:
        thread.join(60)


@pytest.mark.parametrize("kind", ["job", "function", "before hook", "failure hook", "job with a file"])
def test_async_code_that_has_waited_for_the_loop_does_not_start_after_a_pause(no_entries, parts, kind):
    async def work() -> None:
        called.append(kind)

    async def mourn(error) -> None:
        called.append(kind)

    called, plain = [], job("plain", tries=1)(lambda: None)
    plain.on_failure(mourn)
    waits = job("waits")(work)
    schedule.call(work).name("function").yearly()
    schedule.job(plain).name("before hook").yearly().before(work)
    schedule.job(waits).name("job with a file").yearly().send_output_to("report.txt")
    if kind == "failure hook":
        end(claim(plain.dispatch()), Ending.FAILED, "Broken")
    else:
        waits.dispatch() if kind == "job" else operations.trigger(kind)
    worker = parts()
    [(run_id, message)] = worker.take().items()
    with waiting_for_the_loop(worker, message):
        pause(worker)
    worker.store()
    assert (called, run(run_id).state, run(run_id).failures, list(Path().rglob("report.txt"))) == ([], "queued", 0, [])


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_shutdown_costs_an_async_job_that_waits_for_the_loop_no_try(parts):
    async def work():
        pass

    run_id, worker = job("once", tries=1)(work).dispatch(), parts()
    [message] = worker.take().values()
    with waiting_for_the_loop(worker, message):
        shut_down(message.args[0])
    worker.store()
    assert (run(run_id).state, run(run_id).failures) == ("queued", 0)


def test_run_whose_before_hook_has_been_called_goes_on_through_a_pause(no_entries, parts):
    async def work():
        pass

    schedule.job(job("work")(work)).name("it").yearly().before(lambda: pause(worker))
    run_id, worker = operations.trigger("it"), parts()
    worker.execute(*worker.take().values())
    worker.store()
    assert (run(run_id).state, "start_seconds" in worker.lease.details) == ("done", False)


def test_retry_that_a_pause_kept_from_starting_uses_up_no_start_under_its_rate(parts):
    run_id, worker = job("work", rate="2/hour", backoff=0)(lambda: 1 / 0).dispatch(), parts()
    worker.execute(*worker.take().values())
    messages = worker.take() or worker.take()
    pause(worker)
    worker.execute(*messages.values())
    worker.store()
    with transaction() as db:
        clear_pause(db, MAINTENANCE)
    assert (list(worker.take()), [each.ending for each in attempts(run_id)]) == ([run_id], ["failed", "running"])
