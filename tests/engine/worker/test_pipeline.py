import threading

import numpy
import pytest
from sqlalchemy import text

from taskflow import Postpone, Skip, job
from taskflow.base.errors import BadInput
from taskflow.database import engine
from taskflow.ledger.messages.publisher import publisher
from taskflow.worker.runners import shut_down
from tests.support.jobs import quick, slow_export
from tests.support.ledger import all_runs, attempts, change, claim, run


def test_round_stores_what_has_ended_and_claims_only_for_free_threads(database, parts):
    ids, worker = quick.using().dispatch_many([{}] * 5), parts(threads=2)
    first = worker.take()
    assert (list(first), worker.take()) == (ids[:2], {})
    worker.execute(first[ids[0]])
    assert run(ids[0]).state == "running"
    assert (list(worker.take()), run(ids[0]).state) == ([ids[2]], "done")


def test_queues_take_turns_and_exports_leave_a_thread(database, parts):
    exports, worker = slow_export.using().dispatch_many([{}] * 5), parts(threads=3)
    assert (list(worker.take()), worker.take()) == (exports[:2], {})
    assert run(exports[2]).reason == "Waits because each worker keeps its last thread for the other queues."
    other = quick.dispatch()
    assert list(worker.take()) == [other]


def test_claim_that_the_process_knows_nothing_of_is_handed_back(database, parts):
    worker = parts(queues=["other"])
    run_id = claim(quick.dispatch(), worker.lease.id).run_id
    worker.settle()
    assert (run(run_id).state, run(run_id).failures) == ("queued", 0)


def test_ledger_is_polled_while_redis_fails_and_redis_is_used_once_it_is_back(redis, parts):
    worker = parts()
    redis.client.config_set("maxmemory", 1)
    run_id = quick.dispatch()
    publisher().flush(10)
    assert (list(worker.take()), worker.redis.works) == ([run_id], False)
    redis.client.config_set("maxmemory", 0)
    worker.stand_still()
    run_id = quick.dispatch()
    assert (list(worker.take()), worker.redis.works) == ([run_id], True)


def test_postponing_by_a_numpy_number_works(database, parts):
    @job("work")
    def work() -> None:
        raise Postpone("later", seconds=numpy.int64(200))

    run_id, worker = work.dispatch(), parts()
    worker.execute(*worker.take().values())
    worker.settle()
    assert round((run(run_id).run_at - attempts(run_id)[0].finished_at).total_seconds()) == 200


def test_exception_whose_text_cannot_be_had_still_ends_its_run(parts):
    class Speechless(Skip):
        def __str__(self):
            raise ValueError

    @job("work")
    def work() -> None:
        raise Speechless

    run_id, worker = work.dispatch(), parts()
    worker.execute(*worker.take().values())
    worker.settle()
    assert (run(run_id).state, run(run_id).reason) == ("skipped", "<exception str() failed>")


def test_hook_with_a_key_from_a_newer_release_is_queued(database, parts):
    run_id, worker = quick.dispatch(), parts()
    hook = {"on": ["done"], "job": "test:note", "tries": 1, "backoff": [0], "timeout": 9, "colour": "blue"}
    change(run_id, hooks=[hook])
    worker.execute(*worker.take().values())
    worker.take()
    assert (run(run_id).state, len(all_runs(hook_of=run_id))) == ("done", 1)


@pytest.mark.parametrize(
    "hooks", [[{"on": ["done"]}], [{"on": ["done", "failed"], "job": {}, "tries": "many"}], ["nonsense"], 7]
)
def test_outcome_that_cannot_be_stored_fails_its_run_alone(database, parts, hooks):
    ids, worker = quick.using().dispatch_many([{}] * 3), parts()
    change(ids[1], hooks=hooks)
    worker.execute(*worker.take().values())
    worker.settle()
    assert [run(each).state for each in ids] == ["done", "failed", "done"]
    assert run(ids[1]).reason.startswith("The attempt ended as done, but that could not be stored")
    assert not worker.pipeline.completer


def test_outcome_of_a_locked_row_waits_and_the_others_do_not(postgres, parts):
    ids, worker = quick.using().dispatch_many([{}] * 3), parts()
    worker.execute(*worker.take().values())
    with engine().connect() as holder:
        holder.execute(text(f"SELECT 1 FROM taskflow_runs WHERE id = {ids[0]} FOR UPDATE"))
        worker.settle()
        worker.stand_still()
        worker.settle()
        assert [run(each).state for each in ids] == ["running", "done", "done"]
        assert "lock timeout" in worker.pipeline.completer.troubles(0)[0]
    worker.stand_still()
    worker.take()
    assert (run(ids[0]).state, worker.pipeline.completer.troubles(0)) == ("done", [])


def test_outage_fails_no_run(postgres, parts):
    run_id, worker = quick.dispatch(), parts()
    worker.execute(*worker.take().values())
    postgres.sql("ALTER TABLE taskflow_runs RENAME TO away", engine().url.database)
    for _ in range(2):
        worker.round()
    assert "does not exist" in worker.pipeline.claiming.trouble(0)
    postgres.sql("ALTER TABLE away RENAME TO taskflow_runs", engine().url.database)
    worker.take()
    assert (run(run_id).state, worker.pipeline.claiming.trouble(0)) == ("done", None)


@pytest.mark.parametrize("has_started", [True, False])
def test_shutdown_hands_back_a_run_with_one_try_only_if_it_has_not_started(parts, has_started):
    @job("once", tries=1)
    def once() -> None:
        (stopper := threading.Thread(target=shut_down, args=message.args)).start()
        stopper.join()

    run_id, worker = once.dispatch(), parts()
    [message] = worker.take().values()
    worker.execute(message) if has_started else worker.runner.requeue([message])
    worker.store()
    assert run(run_id).state == ("failed" if has_started else "queued")


def test_worker_with_no_thread_is_refused(parts):
    with pytest.raises(BadInput, match="--threads"):
        parts(threads=0)


def test_start_counts_against_its_rate_when_it_is_claimed_beside_a_plain_run(database, redis, parts):
    rated = job("rated", rate="1/hour")(lambda: None)
    ids, worker = [rated.dispatch(), quick.dispatch()], parts()
    publisher().flush(10)
    assert sorted(worker.take()) == ids
    waiting = rated.dispatch()
    assert (worker.take(), run(waiting).state) == ({}, "queued")
