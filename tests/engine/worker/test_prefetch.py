"""Short jobs are prefetched, none is the worse for it, and the ledger tells the truth about them."""

import json
from contextvars import Context
from datetime import timedelta
from types import SimpleNamespace

import pytest
from sqlalchemy import event, select, text

from taskflow import Permanent, clock, current_run, job
from taskflow.database import engine, reading, transaction
from taskflow.database.pools import Pool
from taskflow.jobs import attempt as attempt_module
from taskflow.jobs.attempt import current_attempt
from taskflow.jobs.workflow import journal
from taskflow.ledger import claiming, start_window
from taskflow.ledger.claims import Ending
from taskflow.ledger.messages.publisher import flush_publisher
from taskflow.ledger.pauses import MAINTENANCE, queue_pause, set_pause
from taskflow.ledger.tables import IS_STOPPING, runs
from taskflow.ledger.tallies import roll_up
from taskflow.monitoring.job_figures import figures_by_job
from taskflow.operations import control
from taskflow.worker import prefetch, start_check
from taskflow.worker.keeper.orders import keepers_orders
from taskflow.worker.keeper.process import release_unstarted
from taskflow.worker.keeper.unstarted import Unstarted
from taskflow.worker.rescue import rescue
from tests.support.jobs import notes, quick, slow_export
from tests.support.keepers import keepers_connection
from tests.support.ledger import all_runs, attempts, change, count_runs, end, run
from tests.support.waiting import wait_for


@pytest.fixture
def warm(parts, monkeypatch):
    """Makes a worker that has just ended three runs of a job. Time passes for it only while an operator waits."""
    monkeypatch.setattr(claiming, "IDLE_SECONDS", 1000)

    def make(threads=1):
        worker = parts(threads=threads, prefetch=3)
        worker.lease.details["start_seconds"] = 1000  # so that an operator waits, however slow the test is
        worker.lease.renew()
        monkeypatch.setattr(start_window, "time", SimpleNamespace(sleep=worker.stand_still))
        for _ in range(3):
            quick.dispatch()
            worker.execute(*take(worker).values())
        return worker

    return make


def as_its_keeper(worker):
    orders = json.loads(json.dumps(keepers_orders(worker.lease, may_kill=True)))
    release_unstarted(keepers_connection(), orders, worker.unstarted.stale())


def cancel(run_id):
    with transaction() as db:
        control.cancel(db, run_id)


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

    monkeypatch.setattr(attempt_module, "MAX_BACKDATING", 1000)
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
def test_run_that_has_not_started_goes_back_without_trace(driver, warm, parts, why):
    worker = warm()
    ids = quick.using().dispatch_many([{}] * 4)
    before = [run(each) for each in ids[1:]]
    slow = take(worker)
    assert states(ids) == ["running"] * 4
    if why == "held too long":
        worker.stand_still(0.3)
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
    cancel(ids[1])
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
    assert (len(all_runs(state="queued")), len(worker.prefetch)) == (2, 0)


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
        busy += (take(worker) or take(worker)).values()  # a round may go to a look for async runs behind it
    assert (run(waiting).state, len(worker.prefetch) > 0) == ("queued", True)


@pytest.mark.parametrize("how", ["cancel", queue_pause("default"), MAINTENANCE])
def test_nothing_starts_once_a_cancel_or_a_pause_has_answered(database, warm, taskflow, how):
    worker = warm()
    ids, ran_before = quick.using().dispatch_many([{}] * 4), notes("quick")
    first = take(worker)  # this one has a thread, which has yet to call it
    if how == "cancel":
        before = worker.now
        taskflow("queue:cancel", *ids)
        assert worker.now - before <= 1000, "it has waited once"
    else:
        with transaction() as db:
            set_pause(db, how)
    worker.execute(*first.values())
    assert (worker.handed_over(), take(worker), notes("quick")) == ({}, {}, ran_before)
    assert (states(ids), count_runs(IS_STOPPING)) == (["cancelled" if how == "cancel" else "queued"] * 4, 0)
    assert {(run(each).failures, run(each).attempt) for each in ids} == {(0, int(how == "cancel"))}


def test_cancel_waits_only_for_a_run_that_was_just_claimed(warm):
    worker = warm()
    running, waiting = quick.dispatch(), quick.using(delay=600).dispatch()
    take(worker)
    change(running, started_at=clock.now() - timedelta(hours=1))
    before = worker.now
    cancel(running), cancel(waiting)
    assert worker.now == before


def test_claim_that_has_grown_old_starts_once_the_ledger_has_confirmed_it(database, parts):
    worker, run_id = parts(), quick.dispatch()
    worker.before_commit = worker.stand_still
    messages = take(worker)
    change(run_id, started_at=clock.now() - timedelta(hours=1))
    worker.execute(*messages.values())
    assert notes("quick") == [str(run_id)]
    assert clock.now() - run(run_id).started_at < timedelta(minutes=30), "so a cancel would wait for it"


def test_worker_whose_answers_come_late_widens_its_window_and_operators_wait_for_that(parts, monkeypatch):
    def pause_takes():
        monkeypatch.setattr(start_window, "time", SimpleNamespace(sleep=(slept := []).append))
        start_window.outwait_pause()
        return slept[0]

    run_id, worker, seen = quick.using(tries=1).dispatch(), parts(), []
    for pool in {worker.pipeline.claiming.pool.writer, start_check._pool().writer}:
        event.listen(pool, "commit", lambda _: worker.stand_still(1.5))
    while not notes("quick") and len(seen) < 9:
        worker.execute(*take(worker).values())
        worker.lease.renew()
        worker.store()
        seen.append(pause_takes())
    assert (seen, run(run_id).state, run(run_id).attempt) == ([1, 2, 2], "done", 1)

    worker.stand_still()
    worker.pipeline.audit_at = 0
    worker.round()
    worker.lease.renew()
    assert pause_takes() == 0.5


@pytest.mark.parametrize("has_a_successor", [False, True])
def test_debounced_run_that_a_pause_kept_from_starting_takes_newer_arguments(database, parts, has_a_successor):
    first, worker = quick.using(debounce="key").dispatch("old"), parts()
    messages = take(worker)
    newer = has_a_successor and quick.using(debounce="key").dispatch("newer")
    with transaction() as db:
        set_pause(db, MAINTENANCE)
    worker.stand_still()
    worker.execute(*messages.values())
    worker.store()
    assert (quick.using(debounce="key").dispatch("newest"), run(first).state) == (newer or first, "queued")


def test_run_that_was_prefetched_before_the_process_stood_still_does_not_start(warm):
    worker = warm()
    quick.using().dispatch_many([{}] * 2)
    worker.before_commit = worker.stand_still
    worker.execute(*take(worker).values())
    assert worker.handed_over() == {}


def test_token_is_never_used_twice_and_the_attempt_never_goes_down(database, warm, parts):
    def counters():
        with reading() as db:
            return tuple(db.execute(select(runs.c.token, runs.c.attempt).where(runs.c.id == held)).one())

    worker = warm()
    _, held = quick.using().dispatch_many([{}] * 2)
    take(worker)
    [old], seen = worker.prefetch.claims(), [counters()]
    worker.store()
    seen.append(counters())
    [message] = take(other := parts()).values()
    assert [*seen, counters()] == [(1, 0), (1, 0), (2, 1)]
    assert (end(old), end(old, Ending.LOST, "Lost")) == (None, None)
    with transaction() as db:
        assert not claiming.release(db, [old])
    other.execute(message)
    other.take()
    assert [(each.attempt, each.ending) for each in attempts(held)] == [(1, "done")]


def test_history_shows_the_attempt_of_a_prefetched_run_that_may_have_started(database, warm):
    worker = warm()
    _, held = quick.using().dispatch_many([{}] * 2)
    worker.execute(*take(worker).values())
    worker.execute(*worker.handed_over().values())
    assert "prefetched" in run(held).reason
    assert [(each.attempt, each.ending) for each in attempts(held)] == [(1, "running")]
    cancel(held)
    worker.settle()
    assert (run(held).attempt, [(each.attempt, each.ending) for each in attempts(held)]) == (1, [(1, "cancelled")])


def test_releasing_twice_leaves_another_workers_stopping_thread_on_record(database, warm, parts):
    worker = warm()
    _, held = quick.using().dispatch_many([{}] * 2)
    take(worker)
    with transaction() as db:  # and its answer is lost
        claiming.release(db, worker.prefetch.claims())
    assert list(take(parts())) == [held]
    cancel(held)
    worker.settle()
    assert count_runs(IS_STOPPING) == 1


def test_keeper_releases_only_what_has_not_started(database, warm):
    worker = warm()
    ids = quick.using().dispatch_many([{}] * 4)
    worker.execute(*take(worker).values())
    assert worker.unstarted.stale() == []
    worker.stand_still()
    as_its_keeper(worker)
    assert [(each.state, len(attempts(each.id))) for each in map(run, ids[1:])] == [
        ("running", 1),
        ("queued", 0),
        ("queued", 0),
    ]


def test_keeper_releases_runs_whose_process_loses_the_gil_as_it_gives_them_up(warm):
    worker = warm()
    ids = quick.using().dispatch_many([{}] * 3)
    take(worker)
    worker.stand_still()
    with worker.prefetch.giving_up(every=False):
        as_its_keeper(worker)
    assert (states(ids[1:]), len(worker.prefetch)) == (["queued"] * 2, 0)


def test_supervisor_is_given_new_runs_at_once_and_the_same_ones_only_after_a_while():
    now = [0]
    unstarted = Unstarted(lambda: now[0])
    for run_id in (7, 8):
        now[0] += 0.1
        [place] = unstarted.put([(run_id, 1)])
        now[0] += 2
        assert (unstarted.stale(), unstarted.stale()) == ([(run_id, 1)], [])
        unstarted.clear(place)


def test_run_that_the_keeper_released_and_that_is_claimed_again_runs_once(warm):
    worker = warm()
    _, held = quick.using().dispatch_many([{}] * 2)
    messages, [old] = take(worker), worker.prefetch.claims()
    worker.stand_still()
    as_its_keeper(worker)
    worker.execute(*messages.values())
    messages = take(worker)
    with transaction() as db:
        claiming.release(db, [old])
    assert (list(messages), states([held])) == ([held], ["running"])
    worker.execute(*messages.values())
    assert (take(worker), notes("quick").count(str(held)), states([held])) == ({}, 1, ["done"])


@pytest.mark.parametrize("was_frozen", [True, False])
def test_first_step_trusts_its_claim_unless_the_process_stood_still_meanwhile(parts, monkeypatch, was_frozen):
    monkeypatch.setattr(journal, "OWNED_SECONDS", 1000)
    called = []
    run_id, worker = job("flow")(lambda: current_run().step("charge", called.append, 1)).dispatch(), parts()
    if was_frozen:
        worker.before_commit = worker.stand_still
    [message] = take(worker).values()
    change(run_id, token=2)
    worker.execute(message)
    assert called == ([] if was_frozen else [1])


def test_claim_that_a_gil_hog_cuts_in_half_frees_its_runs_for_others(postgres, parts, monkeypatch):
    monkeypatch.setattr(claiming, "IDLE_SECONDS", 0.1)
    worker, idle, taken = parts(threads=1, prefetch=3), parts(), {}
    worker.pipeline.claiming.pool = Pool(1000)
    worker.prefetch.room, worker.prefetch.may_hold = lambda: 3, lambda _: True
    ids = quick.using().dispatch_many([{}] * 4)
    # Outside this transaction.
    worker.before_commit = lambda: taken.update(Context().run(wait_for, lambda: take(idle), seconds=30))

    assert (take(worker), len(worker.prefetch), sorted(taken)) == ({}, 0, ids)
    assert {(each.attempt, each.worker) for each in map(run, ids)} == {(1, idle.lease.id)}


def test_rounds_are_smaller_for_a_while_after_another_queue_was_served(warm, monkeypatch):
    monkeypatch.setattr(prefetch, "MAX_WHEN_SHARED", 1)
    monkeypatch.setattr(prefetch, "AHEAD_SECONDS", 10_000)
    worker = warm()
    alone = worker.prefetch.room()
    quick.using(queue="other").dispatch()
    worker.execute(*take(worker).values())
    shared = worker.prefetch.room()
    worker.stand_still()
    assert (alone, shared, worker.prefetch.room()) == (3, 1, 3)
