"""Timeouts and cancels, and what waits for a thread that has yet to stop."""

import gc
import sys
import threading
from contextlib import contextmanager

import pytest

from taskflow import job
from taskflow.base.errors import Refused
from taskflow.database import transaction
from taskflow.operations import control
from taskflow.schedule import operations, schedule
from taskflow.schedule.planner import blockers
from taskflow.worker.leaked_locks import recover_thread
from taskflow.worker.rescue import rescue
from tests.support.jobs import quick
from tests.support.ledger import change, expire_leases, run
from tests.support.waiting import wait_for


@pytest.fixture
def deaf():
    """A job that waits in a system call, where no interruption reaches it."""
    door = threading.Lock()
    work = job("deaf", concurrency=1, backoff=0)(lambda: door.acquire())

    @contextmanager
    def inside(worker, message):
        door.acquire(blocking=False)
        thread = threading.Thread(target=worker.execute, args=(message,))
        thread.start()
        wait_for(lambda: sys._current_frames()[thread.ident].f_code.co_name == "<lambda>")
        try:
            yield message.args[0]
        finally:
            door.release()
            thread.join()

    work.inside = inside
    return work


def time_out(worker, attempt):
    attempt.overdue_at -= 7200
    worker.monitor.tick()


def test_limit_and_retry_wait_until_a_timed_out_thread_has_stopped(database, parts, deaf):
    first, second = deaf.using().dispatch_many([{}] * 2)
    worker, other = parts(), parts()
    with deaf.inside(worker, worker.take()[first]) as attempt:
        time_out(worker, attempt)
        assert (worker.take(), other.take(), run(first).failures) == ({}, {}, 1)
        assert "until the thread of its last attempt has stopped" in run(first).reason
    assert worker.take() == {}
    assert list(other.take()) == [second]


def test_cancelled_run_keeps_its_place_until_its_process_is_gone(database, parts, deaf):
    first, second = deaf.using().dispatch_many([{}] * 2)
    worker = parts()
    with deaf.inside(worker, worker.take()[first]) as attempt:
        with transaction() as db:
            control.cancel(db, first)
        attempt.began -= 1
        worker.monitor.check()
        assert (attempt.interrupted, parts().take()) == (True, {})
        with pytest.raises(Refused, match="until its thread has stopped"), transaction() as db:
            control.forget(db, first)
        expire_leases()
        rescue()
        assert list(parts().take()) == [second]


def test_cancel_that_comes_just_after_the_job_has_returned_holds_nothing_up(database, parts):
    limited = job("limited", concurrency=1)(lambda: None)
    first, second = limited.using().dispatch_many([{}] * 2)
    worker = parts()
    worker.execute(worker.take()[first])
    with transaction() as db:
        control.cancel(db, first)
    worker.take()
    assert list(worker.take()) == [second]


def test_entry_is_blocked_until_the_thread_of_its_failed_run_has_stopped(database, no_entries, parts, deaf):
    schedule.job(deaf).name("it").tries(1).yearly()
    schedule.job(quick).name("other").yearly()
    first, worker = operations.trigger("it"), parts()
    with deaf.inside(worker, worker.take()[first]) as attempt:
        time_out(worker, attempt)
        worker.take()
        with transaction() as db:
            assert (run(first).state, blockers(db, ["it", "other"])) == ("failed", {"it": (first, False)})
    worker.take()
    with transaction() as db:
        assert blockers(db, ["it"]) == {}


def test_keeper_learns_the_first_timeout_before_the_job_starts(parts):
    ids, worker = quick.using().dispatch_many([{}] * 2), parts()
    change(ids[1], timeout=5)
    messages = worker.take()
    assert worker.told == [{"overdue_at": messages[ids[1]].args[0].began + 5}]
    worker.execute(*messages.values())
    worker.monitor.tick()
    assert worker.told[-1] == {"overdue_at": None}


def test_leaked_lock_is_found_among_frozen_objects():
    leaked = threading.RLock()
    gc.freeze()
    thread = threading.Thread(target=lambda: (leaked.acquire(), recover_thread()))
    thread.start()
    thread.join()
    assert leaked.acquire(blocking=False)
