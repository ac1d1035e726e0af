"""A step's own tries, and what an operator's retry may and may not run again."""

import asyncio
import time
from contextlib import suppress

import pytest

from taskflow import PartsFailed, Permanent, Postpone, current_run, job, result_of, send_signal
from taskflow.base.errors import Refused
from taskflow.worker.inline import run_in_caller
from tests.support.ledger import all_runs, run


def test_step_is_tried_after_each_backoff_in_which_the_run_is_suspended(shop, time_passes):
    shop.broken["charge"] = OSError("down")

    @job("flow", tries=1)
    def flow():
        try:
            return current_run().using(tries=3, backoff=[100, 1000]).step("charge", shop.do, "charge")
        except OSError:
            return "declined"

    declined, paid = flow.dispatch(), flow.dispatch()
    time_passes(seconds=90)
    assert (run(paid).state, run(paid).failures, len(shop.calls)) == ("suspended", 0, 2)
    assert "for try 2 of 3 at the step 'charge'" in run(paid).reason
    time_passes(seconds=900)
    assert len(shop.calls) == 4
    time_passes()
    assert (result_of(declined), len(shop.calls)) == ("declined", 6)


@pytest.mark.parametrize(("error", "calls"), [(OSError(), 4), (Permanent("no"), 1)])
@pytest.mark.parametrize("kind", ["step", "commit"])
def test_last_try_of_a_step_fails_the_run_for_good_and_a_retry_gives_all_again(shop, operate, error, calls, kind):
    shop.broken["charge"] = error
    flow = job("flow")(
        lambda: getattr(current_run().using(tries=4, backoff=0), kind)("a", lambda *_: shop.do("charge"))
    )
    run_id = flow.dispatch()
    for times in (1, 2):
        run_in_caller(run_id)
        assert (run(run_id).state, len(shop.calls)) == ("failed", times * calls)
        operate("retry", run_id)
    shop.broken.clear()
    run_in_caller(run_id)
    assert result_of(run_id) == "charge"


@pytest.mark.parametrize("style", ["plain", "async"])
@pytest.mark.parametrize(
    ("options", "expected"), [({"timeout": 0.05}, 1), ({"timeout": 0.05, "tries": 2}, 2), ({"timeout": -1}, 0)]
)
def test_step_that_runs_out_of_time_raises_timeout_error(shop, time_passes, style, options, expected):
    def spin():
        shop.do("spin")
        while True:
            time.sleep(0.01)

    def plain():
        try:
            current_run().using(**options).step("slow", spin)
        except TimeoutError as error:
            return str(error)

    async def awaiting():
        try:
            await current_run().using(**options).step("slow", lambda: shop.do("spin") and asyncio.Event().wait())
        except TimeoutError as error:
            return str(error)

    run_id = job("flow", tries=1)(plain if style == "plain" else awaiting).dispatch()
    time_passes(minutes=1)
    assert (result_of(run_id)[:25], len(shop.calls)) == ("The step 'slow' timed out", expected)


def test_timeout_that_is_not_caught_takes_the_jobs_tries(shop, time_passes):
    def spin():
        shop.do("spin")
        while True:
            time.sleep(0.01)

    run_id = job("flow", tries=2)(lambda: current_run().using(timeout=0.05).step("slow", spin)).dispatch()
    time_passes(minutes=1)
    assert (run(run_id).state, len(shop.calls)) == ("failed", 2)


@pytest.mark.parametrize("how", ["raise", "from", "anew"])
@pytest.mark.parametrize("kind", ["step", "part"])
def test_no_retry_charges_again_once_the_failure_was_acted_on(shop, worker, operate, taskflow, kind, how):
    shop.broken["charge"] = ConnectionError()
    part = job("part", tries=1)(shop.do)

    @job("flow", backoff=0)
    def flow():
        now = current_run()
        now.step("reserve", shop.do, "reserve")
        try:
            return now.step("charge", shop.do, "charge") if kind == "step" else now.call("charge", part.part("charge"))
        except (ConnectionError, PartsFailed) as error:
            now.step("release", shop.do, "release")
            if how == "from":
                raise LookupError from error
            if how == "anew":
                raise LookupError  # noqa: B904
            raise

    run_id = flow.dispatch()
    worker.work()
    shop.broken.clear()
    for each in all_runs(state="failed"):
        with pytest.raises(Refused, match=f"queue:retry {run_id} --from"):
            operate("retry", each.id)
    assert "Retried" not in taskflow("queue:retry", "all", code=1)
    assert (run(run_id).failures, shop.calls) == (1, ["reserve", "charge", "release"])

    operate("retry_from", run_id, "Reserve ")
    worker.work()
    assert (result_of(run_id, timeout=0), shop.calls[3:], all_runs(state="failed")) == (
        "charge",
        ["reserve", "charge"],
        [],
    )


def test_handler_that_breaks_is_retried_without_the_step_that_it_handles(shop, operate):
    shop.broken = {"charge": ConnectionError(), "tell": OSError()}

    @job("flow", tries=2)
    def flow():
        try:
            current_run().step("charge", shop.do, "charge")
        except ConnectionError:
            current_run().step("release", shop.do, "release")
            return shop.do("tell")

    run_in_caller(run_id := flow.dispatch())
    shop.broken.clear()
    operate("retry", run_id)
    run_in_caller(run_id)
    assert (result_of(run_id), shop.calls) == ("tell", ["charge", "release", "tell", "tell", "tell"])


def test_failure_that_only_a_wait_has_followed_is_tried_again(shop, operate):
    shop.broken["charge"] = ConnectionError()

    @job("flow")
    def flow():
        try:
            return current_run().step("charge", shop.do, "charge")
        except ConnectionError:
            current_run().sleep("breathe", 0)
            raise

    run_in_caller(run_id := flow.dispatch())
    shop.broken.clear()
    operate("retry", run_id)
    run_in_caller(run_id)
    assert result_of(run_id) == "charge"


@pytest.fixture
def unapproved(shop, worker):
    @job("flow", tries=1)
    def flow():
        now = current_run()
        now.step("ask", shop.do, "ask")
        answer = now.wait_for("approved", timeout=60)
        now.step("note", shop.do, "note")
        if not answer:
            raise Permanent("Nobody approved it.")
        return answer

    run_id = flow.dispatch()
    worker.work()
    return run_id


@pytest.mark.parametrize("first_answer", [None, False])
def test_retry_from_a_wait_waits_anew_once_the_operator_has_seen_what_runs_again(
    unapproved, shop, worker, taskflow, first_answer
):
    assert "cancel it first" in taskflow("queue:retry", unapproved, "--from", "approved", "--yes", code=1)
    worker.end_the_wait(unapproved) if first_answer is None else send_signal(unapproved, "approved", first_answer)
    worker.work()
    assert not send_signal(unapproved, "early"), "the run has ended"

    shown = taskflow("queue:retry", unapproved, "--from", "approved", code=1, answer="n")
    assert [name in shown for name in ("ask ", "approved ", "note ", "Nothing was changed")] == [
        False,
        True,
        True,
        True,
    ]
    assert "has no step 'aproved'" in taskflow("queue:retry", unapproved, "--from", "aproved", code=1)
    assert "one run" in taskflow("queue:retry", "all", "--from", "approved", code=2)

    taskflow("queue:retry", unapproved, "--from", "approved", "--yes")
    worker.work()
    assert send_signal(unapproved, "approved", "yes")
    worker.work()
    assert (result_of(unapproved, timeout=0), shop.calls) == ("yes", ["ask", "note", "note"])


def test_record_that_later_steps_stand_on_is_not_forgotten_alone(unapproved, worker, operate):
    worker.end_the_wait(unapproved)
    worker.work()
    with pytest.raises(Refused, match=r"'note' came after 'ask'.*--from"):
        operate("forget_step", unapproved, "ask")
    with pytest.raises(Refused, match="have changed since they were shown"):
        operate("retry_from", unapproved, "ask", previewed=[1])


def test_retry_from_a_step_that_a_cursor_has_passed_is_refused(shop, operate):
    @job("flow", tries=1)
    def flow():
        cursor = current_run().cursor("rows", 0)
        for row in range(cursor.value, 3):
            current_run().step(f"row-{row}", shop.do, row)
            cursor.move(row + 1)
        shop.do("end")

    shop.broken["end"] = OSError()
    run_in_caller(run_id := flow.dispatch())
    with pytest.raises(Refused, match="'rows' has moved on"):
        operate("retry_from", run_id, "row-1")
    operate("retry_from", run_id, "rows")
    run_in_caller(run_id)
    assert shop.calls == [0, 1, 2, "end"] * 2


@pytest.mark.parametrize("backoff", [0, 5])
def test_tries_of_a_step_reach_the_steps_inside_it(shop, time_passes, backoff):
    def charge():
        return 1 / (shop.calls.count(shop.do("charge")) - 1)

    def checkout():
        current_run().step("reserve", shop.do, "reserve")
        return current_run().step("charge", charge)

    run_id = job("flow")(lambda: current_run().using(tries=2, backoff=backoff).step("all", checkout)).dispatch()
    time_passes(seconds=30)
    assert (result_of(run_id, timeout=0), shop.calls) == (1, ["reserve", "charge", "charge"])


def test_postponing_for_a_failure_that_stands_is_held_and_not_repeated_for_ever():
    @job("flow")
    def flow():
        try:
            current_run().step("charge", int, "x")
        except ValueError as error:
            current_run().step("log", str)
            raise Postpone("later", seconds=1) from error

    run_in_caller(run_id := flow.dispatch())
    assert (run(run_id).cause, "postpones itself for the failure of 'charge'" in run(run_id).reason) == ("held", True)


def test_retry_calls_a_last_failed_step_again_however_the_job_then_raised(shop, operate):
    @job("flow", tries=1)
    def flow():
        with suppress(OSError):
            return current_run().using(tries=2, backoff=0).step("charge", shop.do, "charge")
        raise LookupError

    shop.broken["charge"] = OSError()
    run_in_caller(run_id := flow.dispatch())
    shop.broken.clear()
    operate("retry", run_id)
    run_in_caller(run_id)
    assert result_of(run_id, timeout=0) == "charge"
