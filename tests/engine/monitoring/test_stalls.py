"""What counts as a stall, and what is only waiting."""

import pytest
import time_machine

from taskflow import clock
from taskflow.database import reading, transaction
from taskflow.ledger.leases import WORKER, Lease
from taskflow.ledger.pauses import queue_pause, set_pause
from taskflow.monitoring.stalls import stalls
from taskflow.monitoring.worker_findings import worker_findings
from tests.support.bloat import copy_in, explained, other_session
from tests.support.jobs import limited, quick, slow_export
from tests.support.ledger import end


@pytest.fixture
def stalled_after():
    """The runs that the worker neglects, once this many seconds have passed."""
    with time_machine.travel(clock.now(), tick=False) as traveller:

        def later(seconds, worker):
            traveller.shift(seconds)
            worker.lease.renew()
            with reading() as db:
                return [each.run_id for each in stalls(db)]

        yield later


@pytest.mark.parametrize("dispatch", [quick.dispatch, lambda: limited.dispatch("ana")], ids=["plain", "at a gate"])
def test_due_run_beside_free_threads_is_a_stall_after_two_leases(parts, stalled_after, dispatch):
    worker, run_id = parts(), dispatch()
    assert [stalled_after(seconds, worker) for seconds in (29, 2)] == [[], [run_id]]


def test_any_start_or_end_is_progress(parts, stalled_after):
    worker, ids = parts(threads=1), quick.using().dispatch_many([{}] * 2)
    message = worker.take()[ids[0]]
    assert stalled_after(600, worker) == [], "no thread is free"
    worker.execute(message)
    worker.may_claim = False
    worker.take()
    assert [stalled_after(seconds, worker) for seconds in (29, 2)] == [[], [ids[1]]]


def test_runs_that_wait_for_a_reason_are_no_stall(parts, stalled_after):
    worker = parts(threads=6)
    quick.using(delay=3600).dispatch()
    quick.using(queue="paused").dispatch()
    with transaction() as db:
        set_pause(db, queue_pause("paused"))
    limited.using().dispatch_many([{"user": "ana"}] * 3)
    assert len(worker.take()) == 2
    assert stalled_after(600, worker) == []


def test_idle_worker_beside_a_waiting_run_costs_no_look_at_delayed_runs_or_old_versions(postgres):
    def buffers_read():
        with reading() as db, explained() as buffers:
            assert stalls(db) == []
        return sum(buffers)

    Lease(WORKER, {"queues": None, "jobs": [quick.name], "threads": 1}).renew()
    delayed = quick.using(delay=3600).dispatch()
    quick.using(queue="paused").dispatch()
    with transaction() as db:
        set_pause(db, queue_pause("paused"))
    with other_session() as other:
        other.execute("UPDATE taskflow_leases SET started_at = now() - interval '1h', expires_at = now() + '1h'")
    with other_session() as holder, other_session() as other:
        at_first = buffers_read()
        holder.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        first = copy_in(other, delayed, 30_000)
        some = f"WHERE id BETWEEN {first} AND {first + 10_000}"
        other.execute(f"UPDATE taskflow_runs SET state = 'running', worker = 'w', started_at = now() {some}")
        other.execute(f"UPDATE taskflow_runs SET state = 'done', finished_at = now() - interval '1 hour' {some}")
        other.execute("ANALYZE taskflow_runs")
        other.commit()
        buffers_read()  # moves the bookmarks
        assert buffers_read() < at_first + 150


def test_thread_that_is_kept_for_other_queues_is_no_stall(parts, stalled_after):
    worker = parts(threads=3)
    slow_export.using().dispatch_many([{}] * 5)
    assert (len(worker.take()), stalled_after(600, worker)) == (2, [])


def test_idle_worker_is_not_blamed_for_a_gate_that_another_keeps_moving(parts, stalled_after):
    idle, busy = parts(), parts()
    limited.using().dispatch_many([{"user": "ana"}] * 9)
    taken = busy.take()
    stalled_after(600, busy)
    for message in taken.values():
        end(message.args[0].claim)
    assert stalled_after(0, idle) == []


def test_backlog_of_known_jobs_is_not_read_in_search_of_an_unknown_one(postgres):
    def look():
        with reading() as db, explained() as buffers:
            return [each.key for each in worker_findings(db)], sum(buffers)

    Lease(WORKER, {"queues": None, "jobs": [quick.name], "threads": 1}).renew()
    first = quick.dispatch()
    with other_session() as other:
        copy_in(other, first, 20_000)
    look()
    keys, buffers = look()
    assert (keys, buffers < 200) == ([], True), buffers
    slow_export.dispatch()
    assert look()[0] == ["unknown-jobs"]
