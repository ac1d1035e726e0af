"""Short jobs are claimed ahead of free threads, and none is the worse for it."""

import json
import time
from contextvars import Context
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
from sqlalchemy import text

from taskflow import Permanent, clock, current_run, job
from taskflow.database import engine, transaction
from taskflow.database.service_loop import ServiceLoop
from taskflow.jobs.attempt import current_attempt
from taskflow.ledger.claiming import unclaim
from taskflow.ledger.messages.publisher import flush_publisher
from taskflow.ledger.tables import IS_STOPPING
from taskflow.ledger.tallies import roll_up
from taskflow.monitoring.job_figures import figures_by_job
from taskflow.operations import control
from taskflow.worker.keeper.connection import Connection
from taskflow.worker.keeper.orders import keepers_orders
from taskflow.worker.keeper.shelf import Shelf
from taskflow.worker.outcomes import store_or_fail
from taskflow.worker.rescue import rescue
from tests.support.jobs import notes, quick, slow_export
from tests.support.ledger import all_runs, attempts, change, count_runs, expire_leases, run
from tests.support.waiting import wait_for


@pytest.fixture
def warm(parts, monkeypatch):
    """Makes a worker that has just ended three runs of a job. No time passes for it."""
    monkeypatch.setattr("taskflow.worker.ahead.SHORT_SECONDS", 1000)
    monkeypatch.setattr("taskflow.worker.ahead.AHEAD_SECONDS", 1000)
    monkeypatch.setattr("taskflow.worker.ahead.HOLD_SECONDS", 1000)
    monkeypatch.setattr("taskflow.worker.candidates.IDLE_SECONDS", 1000)

    def make(threads=1):
        worker = parts(threads=threads, ahead=3)
        for _ in range(3):
            quick.dispatch()
            worker.execute(*take(worker).values())
        return worker

    return make


@pytest.fixture
def stand_still(monkeypatch):
    """Call it to have more time pass than a run is held for, as when a job has the GIL."""
    stalls = []
    stalled = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(stalls))
    for module in ("worker.ahead", "worker.consumer", "worker.keeper.shelf", "jobs.attempt", "jobs.workflow.journal"):
        monkeypatch.setattr(f"taskflow.{module}.time", stalled)
    return lambda *_: stalls.append(2000)


@pytest.fixture
def keeper(monkeypatch):
    """Hands back what a worker's shelf gives, with the keeper's own statement."""
    monkeypatch.setattr("taskflow.worker.keeper.orders.FORSAKEN_SECONDS", 0)

    def hand_back(worker):
        orders = json.loads(json.dumps(keepers_orders(worker.lease, may_kill=True)))
        connection, (sql, parameters) = Connection(**orders["database"], deadline=30), orders["unclaim"]
        for run_id in worker.shelf.forsaken():
            connection.execute(sql, parameters | {"run": run_id})

    return hand_back


def take(worker):
    flush_publisher()
    return worker.take()


def states(ids):
    return [run(each).state for each in ids]


def test_thread_goes_from_run_to_run_without_a_round(driver, warm):
    worker = warm()
    ids, order = quick.using().dispatch_many([{}] * 5), []
    messages = take(worker)
    assert (list(messages), states(ids)) == (ids[:1], ["running"] * 4 + ["queued"])
    while messages:
        order += messages
        worker.execute(*messages.values())
        messages = worker.handed_over()
    assert (order, list(take(worker)), states(ids)) == (ids[:4], ids[4:], ["done"] * 4 + ["running"])
    starts = [run(each).started_at for each in ids[:4]]
    assert (starts == sorted(set(starts)), {run(each).cause for each in ids}) == (True, {None})


def test_run_is_timed_from_its_start_to_its_end_and_not_from_its_claim_to_its_storing(database, warm, monkeypatch):
    @job("ends")
    def ends(how: str) -> None:
        if how == "failing":
            raise Permanent
        if how == "printing":
            current_attempt().output.write("hello")
        if how == "completing":
            with current_run().completing():
                pass

    monkeypatch.setattr("taskflow.jobs.attempt.MAX_BACKDATING", 1000)
    worker = warm()
    ends.dispatch("quietly")  # so that it is known to be short
    worker.execute(*take(worker).values())
    for how in ("quietly", "printing", "failing", "completing"):
        _, held = ends.dispatch("quietly"), ends.dispatch(how)
        worker.execute(*take(worker).values())
        change(held, started_at=run(held).started_at - timedelta(hours=1))
        [message] = worker.handed_over().values()
        worker.execute(message)
        attempt = message.args[0]
        attempt.began, attempt.ended_at = attempt.began - 900, attempt.ended_at - 900
        worker.take()
        for stored in (run(held), *attempts(held)):
            assert timedelta() <= stored.finished_at - stored.started_at < timedelta(seconds=600), how


def test_run_does_not_end_before_its_start_while_the_clock_stands_still(parts, time_machine):
    time_machine.move_to(clock.now(), tick=False)
    worker, run_id = parts(), quick.dispatch()
    worker.execute(*take(worker).values())
    worker.take()
    assert run(run_id).seconds == 0


def test_outcome_that_is_stored_long_after_its_end_is_not_dated_behind_the_tallies(database, parts):
    worker = parts()
    run_id = quick.dispatch()
    [message] = take(worker).values()
    change(run_id, started_at=clock.now() - timedelta(hours=2))
    worker.execute(message)
    message.args[0].ended_at -= 3600
    roll_up(seconds=60)
    worker.take()
    assert figures_by_job(clock.now())[quick.name].outcomes == {"done": 1}


@pytest.mark.parametrize("why", ["held too long", "shutting down"])
def test_run_that_has_not_started_goes_back_without_trace(driver, warm, parts, monkeypatch, why):
    worker = warm()
    ids = quick.using().dispatch_many([{}] * 4)
    before = [run(each) for each in ids[1:]]
    slow = take(worker)
    if why == "held too long":
        monkeypatch.setattr("taskflow.worker.ahead.HOLD_SECONDS", -1)
        worker.ahead.slow_down()
    else:
        worker.may_claim = False
    worker.take()
    worker.execute(*slow.values())
    assert (worker.handed_over(), attempts(ids[1])) == ({}, [])
    assert [(now.state, now.attempt, now.started_at, now.run_at) for now in map(run, ids[1:])] == [
        ("queued", 0, None, each.run_at) for each in before
    ]
    assert list(take(parts())) == ids[1:]


@pytest.mark.parametrize("options", [{"tries": 1}, {"expires": 600}, {"debounce": "key"}, "of another job"])
def test_run_that_must_wait_for_a_thread_is_neither_held_nor_passed(driver, warm, options):
    other = job("other")(lambda: None)
    worker = warm()
    first, second = quick.dispatch(), quick.dispatch()
    special = (other if options == "of another job" else quick.using(**options)).dispatch()
    messages = take(worker)
    assert (list(messages), run(special).state) == ([first], "queued")
    last = quick.dispatch()
    assert (take(worker), states([second, special, last])) == ({}, ["running", "queued", "queued"])
    worker.execute(*messages.values())
    worker.execute(*worker.handed_over().values())
    assert list(take(worker)) == [special]


def test_lost_worker_costs_a_try_only_where_a_start_was_recorded(database, warm):
    worker = warm()
    ids = quick.using().dispatch_many([{}] * 4)
    worker.execute(*take(worker).values())
    [second] = worker.handed_over().values()
    second.args[0].began -= 1
    worker.monitor.check()
    with engine().begin() as connection:
        connection.execute(text("DELETE FROM taskflow_leases"))
    rescue()
    assert [(each.state, each.failures) for each in map(run, ids[1:])] == [("queued", 1), ("queued", 0), ("queued", 0)]
    assert "may not have started" in attempts(ids[2])[0].reason
    assert attempts(ids[1])[0].finished_at - attempts(ids[1])[0].started_at > timedelta(seconds=1)


def test_held_run_that_is_cancelled_stays_so_and_can_be_retried(database, warm, parts):
    worker = warm()
    ids = quick.using().dispatch_many([{}] * 3)
    take(worker)
    with transaction() as db:
        control.cancel(db, ids[1])
    worker.may_claim = False
    worker.take()
    assert states(ids) == ["running", "cancelled", "queued"]
    with transaction() as db:
        control.retry(db, ids[1])
    assert sorted(take(parts())) == ids[1:]


def test_held_run_whose_row_is_locked_goes_back_later_and_holds_up_nothing(postgres, warm):
    worker = warm()
    ids = quick.using().dispatch_many([{}] * 3)
    first, worker.may_claim = take(worker), False
    worker.execute(*first.values())
    with engine().connect() as holder:
        holder.execute(text(f"SELECT 1 FROM taskflow_runs WHERE id = {ids[1]} FOR UPDATE"))
        worker.take()
        assert states(ids) == ["done", "running", "queued"]
    worker.take()
    assert (len(all_runs(state="queued")), worker.consumer.holds_runs) == (2, False)


def test_slow_queue_has_its_turn_amid_a_backlog_of_short_jobs(driver, warm):
    worker = warm(threads=2)
    quick.using().dispatch_many([{}] * 30)
    busy = list(take(worker).values())
    export, started = slow_export.dispatch(), []
    while busy and export not in started:
        worker.execute(busy.pop(0))
        started += (messages := take(worker))
        busy += messages.values()
    assert started.index(export) < 10

    waiting = slow_export.dispatch()  # for the thread of the first, so it holds up no one
    for _ in range(5):
        worker.execute(busy.pop(next(at for at, each in enumerate(busy) if each.options["run_id"] != export)))
        busy += take(worker).values()
    assert (run(waiting).state, len(worker.ahead) > 0) == ("queued", True)


def test_run_that_was_claimed_before_the_process_stood_still_does_not_start_after_its_cancel(
    warm, stand_still, monkeypatch
):
    worker = warm()
    _, held = quick.using().dispatch_many([{}] * 2)
    monkeypatch.setattr("taskflow.worker.consumer.note_starts", stand_still)
    first = take(worker)
    with transaction() as db:
        control.cancel(db, held)
    worker.execute(*first.values())
    assert worker.handed_over() == {}


def test_rescue_spares_a_run_that_has_since_gone_back_and_started_elsewhere(database, warm, parts, monkeypatch):
    frozen, other = warm(), parts()
    ids = quick.using().dispatch_many([{}] * 3)
    take(frozen)
    expire_leases()
    other.lease.renew()

    def thaw_first(*arguments):
        frozen.consumer.hand_back_held(every=True)
        take(other)
        return store_or_fail(*arguments)

    monkeypatch.setattr("taskflow.worker.rescue.store_or_fail", thaw_first)
    assert [each.run_id for each in rescue()] == ids[:1]
    assert [(each.state, each.worker) for each in map(run, ids[1:])] == [("running", other.lease.id)] * 2


def test_handing_back_twice_leaves_another_workers_stopping_thread_on_record(database, warm, parts):
    worker = warm()
    _, held = quick.using().dispatch_many([{}] * 2)
    take(worker)
    claims = worker.ahead.claims()
    with transaction() as db:  # and its answer is lost
        unclaim(db, claims, worker.lease.id)
    assert list(take(parts())) == [held]
    with transaction() as db:
        control.cancel(db, held)
    worker.consumer.hand_back_held(every=True)
    assert count_runs(IS_STOPPING) == 1


def test_keeper_hands_back_only_what_has_not_started(database, warm, keeper, stand_still, monkeypatch):
    worker = warm()
    ids = quick.using().dispatch_many([{}] * 4)
    worker.execute(*take(worker).values())
    monkeypatch.setattr("taskflow.worker.keeper.shelf.FORSAKEN_SECONDS", 1000)
    assert worker.shelf.forsaken() == []
    stand_still()
    keeper(worker)
    assert [(each.state, each.attempt) for each in map(run, ids[1:])] == [("running", 1), ("queued", 0), ("queued", 0)]


def test_keeper_hands_back_runs_whose_process_loses_the_gil_as_it_gives_them_up(warm, keeper, stand_still, monkeypatch):
    worker = warm()
    ids, seen = quick.using().dispatch_many([{}] * 3), []
    first = take(worker)
    stand_still()
    worker.execute(*first.values())

    def lose_the_gil():
        keeper(worker)
        seen.extend(states(ids[1:]))
        return transaction()

    monkeypatch.setattr("taskflow.worker.consumer.transaction", lose_the_gil)
    worker.consumer.hand_back_held(every=False)
    assert (seen, worker.consumer.holds_runs) == (["queued"] * 2, False)


def test_shelf_gives_new_runs_at_once_and_the_same_ones_only_after_a_while(stand_still, monkeypatch):
    monkeypatch.setattr("taskflow.worker.keeper.shelf.AGAIN_SECONDS", 100_000)
    shelf = Shelf()
    for run_id in (7, 8):
        [place] = shelf.put([run_id])
        stand_still()
        assert (shelf.forsaken(), shelf.forsaken()) == ([run_id], [])
        shelf.clear(place)


@pytest.mark.parametrize("has_started", [True, False])
def test_run_that_the_keeper_handed_back_and_that_is_claimed_again_runs_once(
    warm, keeper, stand_still, monkeypatch, has_started
):
    worker = warm()
    _, held = quick.using().dispatch_many([{}] * 2)
    first, feed = take(worker), worker.consumer._feed

    def choose_and_lose_the_gil(busy):
        feed.turns.notice({"default": [0]})
        claimer = type(feed).choose(feed, busy)
        stand_still()
        keeper(worker)
        return claimer

    with monkeypatch.context() as patch:
        patch.setattr(feed, "choose", choose_and_lose_the_gil)
        worker.take()
    assert [each.run_id for each in worker.ahead.claims()] == [held, held]
    if has_started:
        monkeypatch.setattr(worker.ahead, "has_held_too_long", lambda: False)  # as if that was only just so
        worker.execute(*first.values())
    worker.consumer.hand_back_held(every=False)
    assert states([held]) == ["running"]
    messages = worker.handed_over() if has_started else first
    while messages:
        worker.execute(*messages.values())
        messages = take(worker)
    assert (notes("quick").count(str(held)), states([held])) == (1, ["done"])


@pytest.mark.parametrize("was_frozen", [True, False])
def test_first_step_trusts_its_claim_unless_the_process_stood_still_meanwhile(
    parts, stand_still, monkeypatch, was_frozen
):
    for limit in ("worker.consumer.ROUND_SECONDS", "jobs.workflow.journal.OWNED_SECONDS"):
        monkeypatch.setattr(f"taskflow.{limit}", 1000)
    if was_frozen:
        monkeypatch.setattr("taskflow.worker.consumer.note_starts", stand_still)
    called = []
    run_id = job("flow")(lambda: current_run().step("charge", called.append, 1)).dispatch()
    [message] = take(worker := parts()).values()
    change(run_id, attempt=2)
    worker.execute(message)
    assert called == ([] if was_frozen else [1])


def test_claim_that_a_gil_hog_cuts_in_half_frees_its_runs_for_others(postgres, warm, parts, monkeypatch):
    def lose_the_gil(*_):
        monkeypatch.setattr("taskflow.worker.consumer.note_starts", lambda *_: None)
        taken.update(Context().run(wait_for, lambda: take(idle), seconds=30))  # outside this transaction

    monkeypatch.setattr("taskflow.worker.consumer.ServiceLoop", partial(ServiceLoop, deadline=1000))
    monkeypatch.setattr("taskflow.worker.candidates.IDLE_SECONDS", 0.1)
    worker, idle, taken = parts(threads=1, ahead=3), parts(), {}
    monkeypatch.setattr(worker.ahead, "room", lambda: 3)
    monkeypatch.setattr(worker.ahead, "may_hold", lambda _: True)
    ids = quick.using().dispatch_many([{}] * 4)
    monkeypatch.setattr("taskflow.worker.consumer.note_starts", lose_the_gil)

    assert (take(worker), len(worker.ahead), sorted(taken)) == ({}, 0, ids)
    assert {(each.attempt, each.worker) for each in map(run, ids)} == {(1, idle.lease.id)}


def test_rounds_are_smaller_for_a_while_after_another_queue_was_served(warm, monkeypatch, stand_still):
    monkeypatch.setattr("taskflow.worker.ahead.MAX_WHEN_SHARED", 1)
    monkeypatch.setattr("taskflow.worker.ahead.SHARED_SECONDS", 1000)
    worker = warm()
    monkeypatch.setattr("taskflow.worker.ahead.AHEAD_SECONDS", 10_000)
    alone = worker.ahead.room()
    quick.using(queue="other").dispatch()
    worker.execute(*take(worker).values())
    shared = worker.ahead.room()
    stand_still()
    assert (alone, shared, worker.ahead.room()) == (3, 1, 3)
