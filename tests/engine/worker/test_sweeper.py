from sqlalchemy import text

from taskflow import job
from taskflow.database import engine
from taskflow.ledger.claims import Ending
from taskflow.schedule import operations, schedule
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
