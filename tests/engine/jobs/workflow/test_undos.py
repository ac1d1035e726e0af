import asyncio
from contextlib import suppress

import pytest
from sqlalchemy import update

from taskflow import PartsFailed, Permanent, broker, current_run, job, result_of
from taskflow.base.errors import Refused
from taskflow.database import transaction
from taskflow.database.schema import db_now
from taskflow.ledger.claims import Ending, Outcome
from taskflow.ledger.outcomes import Ended, end_attempts
from taskflow.ledger.retention import prune_history
from taskflow.ledger.tables import runs
from taskflow.ledger.transitions import expire, mark_stopped
from taskflow.monitoring.findings import other_findings
from taskflow.worker.rescue import rescue
from tests.support.ledger import all_runs, change, claim
from tests.support.site import configure


@pytest.fixture
def back(shop):
    return job("back", tries=1)(shop.do)


@pytest.fixture
def order(shop, back):
    @job("order", tries=1)
    def order(name: str = "", waits: bool = False):
        now = current_run()
        for step, undo in (("reserve", "release"), ("charge", "refund")):
            now.step(step, shop.do, name + step)
            now.undo(undo, back.part(name + undo))
        if waits:
            now.sleep("nap", 600)
        return now.step("ship", shop.do, name + "ship")

    return order


def findings():
    return {each.key: each.cause for each in other_findings()}


def test_run_that_is_done_undoes_nothing(order, shop, worker):
    run_id = order.dispatch()
    assert (worker.work(), shop.calls) == ([run_id], ["reserve", "charge", "ship"])


@pytest.mark.parametrize("ending", ["fails", "is cancelled", "loses its worker", "expires"])
def test_undos_run_latest_first_and_one_at_a_time(database, order, shop, worker, operate, ending):
    shop.broken["ship"] = OSError()
    run_id = order.dispatch(waits=ending != "fails")
    worker.work(most=1)
    if ending == "is cancelled":
        operate("cancel", run_id)
    elif ending != "fails":
        change(run_id, state="queued", run_at=db_now())
        if ending == "expires":
            change(run_id, expires_at=db_now(-1))
            with transaction() as db:
                expire(db)
        else:
            claim(run_id, "a worker that dies")
            rescue()

    assert [each.state for each in all_runs(hook_of=run_id)] == ["queued", "suspended"]
    worker.work()
    assert shop.calls[-2:] == ["refund", "release"]


def test_sync_driver_undoes_in_the_caller(order, shop):
    configure(QUEUE_CONNECTION="sync")
    shop.broken["ship"] = OSError()
    order.dispatch()
    assert shop.calls == ["reserve", "charge", "ship", "refund", "release"]


def test_undo_that_is_not_awaited_stands_all_the_same(back, shop, worker):
    @job("flow", tries=1)
    async def flow():
        await current_run().undo("release", back.part("release"))
        await asyncio.sleep(0)
        current_run().undo("refund", back.part("refund"))
        raise Permanent

    flow.dispatch()
    worker.work()
    assert shop.calls == ["refund", "release"]


def test_undo_waits_until_the_cancelled_runs_thread_has_stopped(database, order, shop, worker, operate):
    run_id = order.dispatch(waits=True)
    worker.work()
    change(run_id, state="queued")
    running = claim(run_id, worker.worker.lease.id)
    operate("cancel", run_id)
    worker.worker.pipeline.audit_at = float("inf")
    assert worker.work() == []
    with transaction() as db:
        mark_stopped(db, [(run_id, running.attempt)])
    worker.work()
    assert shop.calls[-2:] == ["refund", "release"]


@pytest.mark.parametrize("ending", ["fails", "is cancelled"])
def test_parts_are_undone_before_their_workflow(database, order, back, shop, worker, operate, ending):
    @job("whole", tries=1)
    def whole():
        current_run().undo("close", back.part("close"))
        current_run().call("order", order.part("its ", ending != "fails"))

    shop.broken["its ship"] = OSError()
    run_id = whole.dispatch()
    worker.work()
    if ending == "is cancelled":
        operate("cancel", run_id)
        worker.work()
    assert shop.calls[-3:] == ["its refund", "its release", "close"]


@pytest.mark.parametrize(("remedy", "after"), [("retry", ["refund", "release"]), ("forget", ["release"])])
def test_undo_that_fails_holds_the_rest_and_alerts_until_an_operator_acts(
    order, shop, worker, operate, taskflow, remedy, after
):
    shop.broken = {"ship": OSError(), "refund": OSError()}
    run_id = order.dispatch()
    worker.work()
    refund, release = all_runs(hook_of=run_id)
    assert (refund.state, release.state, f"In run {refund.id}" in findings()["undo"]) == ("failed", "suspended", True)
    assert f"back: run {refund.id} is failed" in taskflow("runs:show", run_id)
    with pytest.raises(Refused, match="is not done"):
        operate("retry_from", run_id, "reserve")
    with transaction() as db:
        db.execute(update(runs).where(runs.c.state == "failed").values(finished_at=db_now(-99 * 86400)))
    assert prune_history(days=7, failed_days=30) == 0

    shop.broken.clear()
    shop.calls.clear()
    operate(remedy, refund.id)
    worker.work()
    assert (shop.calls, "undo" in findings()) == (after, False)


def test_retry_never_goes_on_as_if_undone_steps_still_stood(database, order, shop, worker, operate):
    shop.broken["ship"] = OSError()
    run_id = order.dispatch()
    worker.work()
    shop.broken.clear()
    shop.calls.clear()
    for action in (["retry"], *(["retry_from", each] for each in ("ship", "charge", "release"))):
        with pytest.raises(Refused, match=r"from 'reserve' on.*--from"):
            operate(action[0], run_id, *action[1:])
    operate("retry_from", run_id, "reserve")
    worker.work()
    assert (result_of(run_id, timeout=0), shop.calls) == ("ship", ["reserve", "charge", "ship"])


def test_workflow_whose_part_was_undone_is_not_simply_retried(order, shop, worker, operate):
    shop.broken["ship"] = OSError()
    run_id = job("whole")(lambda: current_run().call("order", order.part())).dispatch()
    worker.work()
    shop.broken.clear()
    shop.calls.clear()
    with pytest.raises(Refused, match="--from"):
        operate("retry", run_id)
    operate("retry_from", run_id, "order")
    worker.work()
    assert (result_of(run_id, timeout=0), shop.calls) == ("ship", ["reserve", "charge", "ship"])


def test_retry_before_any_undo_has_started_calls_them_off_until_the_next_failure(order, shop, worker, operate):
    shop.broken["ship"] = OSError()
    run_id = order.dispatch()
    worker.work(most=1)
    operate("retry", run_id)
    assert all_runs(hook_of=run_id) == []
    worker.work()
    assert shop.calls == ["reserve", "charge", "ship", "ship", "refund", "release"]


@pytest.mark.parametrize(("tries", "after"), [(1, ["cancel hotel"]), (2, ["flight", "cancel hotel"])])
def test_step_that_ends_after_its_sibling_has_failed_gets_its_undo(back, shop, worker, tries, after):
    async def book(what):
        while what == "hotel" and "flight" not in shop.calls:
            await asyncio.sleep(0)
        await asyncio.sleep(0.05 * (what == "hotel"))
        shop.do(what)

    @job("trip", tries=tries, backoff=0)
    async def trip():
        async def leg(what):
            await current_run().step(what, book, what)
            await current_run().undo(f"cancel {what}", back.part(f"cancel {what}"))

        await asyncio.gather(leg("flight"), leg("hotel"))

    shop.broken["flight"] = OSError()
    trip.dispatch()
    worker.work()
    assert shop.calls == ["flight", "hotel", *after]


def test_retry_goes_back_before_every_step_that_an_undo_may_stand_for(back, shop, worker, operate):
    @job("trip", tries=1)
    def trip():
        now = current_run()
        for what in ("quote", "flight", "hotel"):
            now.step(what, shop.do, what)
        for what in ("flight", "hotel"):
            now.undo(f"cancel {what}", back.part(f"cancel {what}"))
        now.step("pay", shop.do, "pay")

    shop.broken["pay"] = OSError()
    run_id = trip.dispatch()
    worker.work(most=1)
    with pytest.raises(Refused, match="is being undone"):
        operate("retry_from", run_id, "flight")
    worker.work()
    with pytest.raises(Refused, match="from 'flight' on"):
        operate("retry_from", run_id, "hotel")


def test_workflow_goes_on_from_a_failed_part_only_when_that_is_undone(database, order, shop, worker):
    @job("whole")
    def whole():
        with suppress(PartsFailed):
            current_run().call("first", order.part())
        current_run().step("again", shop.do, "again")

    shop.broken["ship"] = OSError()
    whole.dispatch()
    worker.work()
    assert shop.calls[-3:] == ["refund", "release", "again"]


def test_parts_that_a_failed_run_leaves_are_cancelled_so_that_its_undos_start(order, back, shop, worker):
    @job("whole", tries=1)
    async def whole():
        now = current_run()
        await now.undo("close", back.part("close"))
        await asyncio.gather(
            now.call("slow", order.part("slow ", True)), now.call("pack", back.using(priority=-1).part("pack"))
        )

    shop.broken["pack"] = OSError()
    whole.dispatch()
    worker.work()
    assert shop.calls[-3:] == ["slow refund", "slow release", "close"]


def test_undo_that_has_long_waited_for_its_workflows_work_raises_an_alert(order, worker, operate):
    run_id = order.dispatch(waits=True)
    worker.work()
    change(run_id, state="queued")
    claim(run_id, worker.worker.lease.id)
    operate("cancel", run_id)
    assert "undo" not in findings()
    change(all_runs(hook_of=run_id)[0].id, created_at=db_now(-700))
    assert "Undos wait for a part" in findings()["undo"]


def test_retry_all_takes_a_failed_undo(database, order, shop, worker, taskflow):
    shop.broken = {"ship": OSError(), "refund": OSError()}
    order.dispatch()
    worker.work()
    shop.broken.clear()
    assert "Retried 1 run" in taskflow("queue:retry", "all", code=1)
    worker.work()
    assert shop.calls[-2:] == ["refund", "release"]


def test_doctor_finds_an_undo_whose_job_is_gone(order, worker, taskflow):
    run_id = order.dispatch(waits=True)
    worker.work()
    del broker.actors["back"]
    assert f"such as run {run_id}: the recorded undo of order is a run of back" in taskflow("doctor", code=1)


def test_runs_that_fail_together_have_a_line_of_undos_each(database, order, worker):
    ids = [order.dispatch(name, waits=True) for name in "ab"]
    worker.work()
    for run_id in ids:
        change(run_id, state="queued")
    endings = [Ended(claim(run_id), Outcome(Ending.PERMANENT, "Broken")) for run_id in ids]
    with transaction() as db:
        end_attempts(db, endings)
    assert [[undo.state for undo in all_runs(hook_of=each)] for each in ids] == [["queued", "suspended"]] * 2
