from types import SimpleNamespace

import pytest
from sqlalchemy import text

from taskflow import job
from taskflow.admission import admitter
from taskflow.database import engine
from taskflow.ledger.claims import Ending
from taskflow.ledger.messages.publisher import flush_publisher
from taskflow.ledger.messages.redis_queues import redis_queues
from taskflow.schedule import operations, schedule
from taskflow.worker import sweeper
from tests.support.jobs import limited, quick
from tests.support.ledger import change, claim, end, run


def test_gate_that_someone_else_has_locked_is_passed_over(postgres, parts):
    other = job("other", concurrency=1)(lambda: None)
    behind_the_lock, free, worker = limited.dispatch("ana"), other.dispatch(), parts()
    with engine().connect() as holder:
        holder.execute(text("SELECT pg_advisory_xact_lock(hashtextextended('gate test:limited', 0))"))
        assert list(worker.take()) == [free]
    assert list(worker.take()) == [behind_the_lock]


def test_locked_run_at_a_gate_is_passed_over(postgres, parts):
    ids, worker = [limited.dispatch("ana") for _ in range(3)], parts()
    with engine().connect() as holder:
        holder.execute(text(f"SELECT 1 FROM taskflow_runs WHERE id = {ids[0]} FOR UPDATE"))
        assert list(worker.take()) == ids[1:]


def test_run_that_fails_after_its_block_was_lifted_is_retried(database, no_entries, parts):
    schedule.job(quick).name("it").yearly()
    run_id, worker = operations.trigger("it"), parts()
    change(run_id, backoff=[0])
    worker.sweep()
    running = claim(run_id)
    operations.clear_cache()
    end(running, Ending.FAILED, "KeyError")
    assert (list(worker.take()), run(run_id).attempt) == ([run_id], 2)


def backlog_in_redis(monkeypatch):
    """Of 100 runs, and a sweep that looks at 10 first."""
    monkeypatch.setattr(sweeper, "PAGE", 10)
    quick.using().dispatch_many([{}] * 100)
    flush_publisher()
    return redis_queues()


def test_sweep_reads_no_further_for_the_runs_that_workers_are_claiming(redis, parts, monkeypatch):
    queues, worker = backlog_in_redis(monkeypatch), parts()
    for left in (60, 20):
        taken = queues.take({"default": 40}, 40)["default"]
        worker.sweep()
        assert queues.size("default") == left + 10
        assert queues.take({"default": 10}, 10)["default"] == taken[:10]
        for run_id in taken:
            claim(run_id)


def test_sweep_publishes_all_of_a_gap_that_is_still_there_at_the_next_look(redis, parts, monkeypatch):
    queues, worker = backlog_in_redis(monkeypatch), parts()
    queues.take({"default": 60}, 60)
    worker.sweep()
    for run_id in queues.take({"default": 10}, 10)["default"]:
        claim(run_id)
    worker.sweep()
    assert queues.size("default") == 90


@pytest.mark.parametrize(("took", "looks"), [(0.01, 13), (1, 3)])
def test_look_for_runs_that_lack_their_gate_rests_in_proportion_to_the_backlog(monkeypatch, took, looks):
    clock = SimpleNamespace(now=0.0, looks=0, monotonic=lambda: clock.now)

    def look_in_vain(only_due):
        clock.now, clock.looks = clock.now + took, clock.looks + 1

    monkeypatch.setattr(admitter, "time", clock)
    monkeypatch.setattr(admitter, "gate_older_runs", look_in_vain)
    admitting = admitter.Admitter({})
    for second in range(0, 61, 5):
        clock.now = second
        admitting.reconcile()
    assert clock.looks == looks
