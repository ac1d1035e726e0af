from datetime import UTC, datetime

import pytest
from sqlalchemy import update

from taskflow import PartsFailed, Skip, current_run, job, result_of
from taskflow.base.errors import BadInput, Refused
from taskflow.database import transaction
from taskflow.database.schema import db_now
from taskflow.jobs.workflow import parts as workflow_parts
from taskflow.ledger.retention import prune_history
from taskflow.ledger.tables import runs
from taskflow.ledger.transitions import expire
from taskflow.worker.rescue import rescue
from tests.support.ledger import all_runs, change, claim, run


@pytest.fixture
def broken():
    """The numbers for which `square` fails."""
    return set()


@pytest.fixture
def square(broken):
    @job("square", tries=1)
    def square(number: int) -> int:
        if number in broken:
            raise ValueError(f"no {number}")
        return number * number

    return square


@pytest.fixture
def total(square):
    """Parts within parts, `depth` deep."""

    @job("total", concurrency=1, tries=1)
    def total(depth: int = 0) -> int:
        parts = [total.part(depth - 1)] * 2 if depth else map(square.part, (1, 2, 3))
        return sum(current_run().gather("parts", parts))

    return total


def states(name):
    return [each.state for each in all_runs(job=name)]


def test_nested_parts_complete_on_one_thread_and_descendants_finish_first(worker, total):
    root = total.dispatch(2)
    worker.work()

    assert result_of(root, timeout=0) == 4 * 14
    assert {each.attempt for each in all_runs(job="total")} == {2}
    assert all(each.finished_at <= run(each.parent_id).finished_at for each in all_runs()[1:])


def test_gather_of_nothing_returns_at_once(worker):
    run_id = job("flow")(lambda: current_run().gather("none", [])).dispatch()
    assert (worker.work(), result_of(run_id, timeout=0)) == ([run_id], [])


def test_every_way_in_which_a_part_can_fail_wakes_the_parent_with_which_and_why(
    database, worker, square, broken, operate
):
    caught = []

    @job("flow")
    def flow():
        try:
            current_run().gather("all", map(square.part, range(5)))
        except PartsFailed as error:
            caught.append(error)
            raise

    root = flow.dispatch()
    worker.work(most=1)
    _, _, lost, cancelled, expired = (each.id for each in all_runs(job="square"))
    broken.add(1)
    claim(lost, "a worker that dies")
    change(cancelled, run_at=db_now(600))
    change(expired, expires_at=datetime(2020, 1, 1, tzinfo=UTC))
    worker.work()
    rescue()
    operate("cancel", cancelled)
    assert worker.work() == []
    with transaction() as db:
        expire(db)

    assert worker.work() == [root]
    [error] = caught
    assert {place: (each.state, each.cause) for place, each in error.failures.items()} == {
        1: ("failed", None),
        2: ("failed", "lost"),
        3: ("cancelled", None),
        4: ("skipped", "expired"),
    }
    assert (error.results[0], run(root).state) == (0, "failed")
    assert f"4 of the 5 parts of 'all' failed. Run {root + 2} is failed: ValueError: no 1" in run(root).reason

    broken.clear()
    operate("retry", root)
    worker.work()
    assert [each.attempt for each in all_runs(state="done")] == [4, 1, 2, 2, 1, 1]


def test_code_after_a_gather_fails_alone_and_its_retry_runs_no_part_again(worker, square, broken, operate):
    skipper = job("skipper")(lambda: (_ for _ in ()).throw(Skip("nothing to do")))
    broken.add(2)

    @job("flow", tries=1)
    def flow():
        results = current_run().gather("all", [square.part(2), square.part(3), skipper.part()], allow_failures=True)
        if broken:
            raise OSError
        return list(map(str, results))

    root = flow.dispatch()
    worker.work()
    assert [each.state for each in all_runs()] == ["failed", "failed", "done", "skipped"]
    broken.clear()
    operate("retry", root)
    assert (worker.work(), result_of(root)) == ([root], ["ValueError: no 2", "9", "None"])


def test_retrying_the_failed_parts_resumes_the_whole(database, worker, total, broken, operate):
    broken.add(2)
    root = total.dispatch(1)
    worker.work()
    assert states("total") == ["failed"] * 3
    broken.clear()
    for part in all_runs(job="square", state="failed"):
        operate("retry", part.id)
    worker.work()

    assert result_of(root, timeout=0) == 28
    assert sorted(each.attempt for each in all_runs(job="square")) == [1, 1, 1, 1, 2, 2]


def test_workflow_that_went_on_from_a_failure_replays_it_even_if_the_part_is_retried(worker, square, broken, operate):
    broken.add(2)

    @job("flow")
    def flow():
        try:
            return current_run().call("try", square.part(2))
        except PartsFailed as error:
            current_run().sleep("refund", 600)
            return str(error.failures[0])

    root = flow.dispatch()
    worker.work()
    broken.clear()
    operate("retry", root + 1)
    worker.work()
    worker.end_the_wait(root)
    worker.work()
    assert (result_of(root + 1), result_of(root)) == (4, "ValueError: no 2")


def test_step_with_live_parts_cannot_be_forgotten(worker, total, operate):
    root = total.dispatch()
    worker.work(most=1)
    with pytest.raises(Refused, match="has live parts"):
        operate("forget_step", root, "parts")


def test_cancel_ends_the_whole_tree_and_a_retry_brings_it_back(database, worker, total, square, operate):
    told = []
    square.on_cancel(lambda db, number: told.append(number))
    root = total.dispatch(1)
    worker.work(most=4)
    running = claim(all_runs(job="square", state="queued")[0].id, worker.worker.lease.id)
    finished = states("square").count("done")
    operate("cancel", root)

    assert {each.state for each in all_runs()} <= {"cancelled", "done"}
    assert len(told) == states("square").count("cancelled") == len(states("square")) - finished
    with pytest.raises(Refused, match="which was cancelled"):
        operate("retry", running.run_id)
    operate("retry", root)
    worker.worker.pipeline.audit_at = 0
    worker.work()
    assert result_of(root, timeout=0) == 28


def test_parts_are_pruned_and_forgotten_only_with_their_root(database, worker, total, broken, operate):
    @job("flow")
    def flow():
        result = current_run().call("total", total.part(1))
        current_run().sleep("month", 30 * 86400)
        return result

    def prune():
        with transaction() as db:
            db.execute(update(runs).where(runs.c.finished_at.is_not(None)).values(finished_at=db_now(-40 * 86400)))
        return prune_history(days=7, failed_days=30)

    root = flow.dispatch()
    worker.work()
    assert prune() == 0
    worker.end_the_wait(root)
    worker.work()
    assert (result_of(root, timeout=0), prune(), all_runs()) == (28, 10, [])

    broken.add(1)
    root = flow.dispatch()
    worker.work()
    with pytest.raises(Refused, match="still needs it"):
        operate("forget", root + 1)
    operate("forget", root)
    assert all_runs() == []


def test_limits_on_parts_are_refused_clearly(worker, total, square, monkeypatch):
    monkeypatch.setattr(workflow_parts, "MAX_PARTS", 4)
    monkeypatch.setattr(workflow_parts, "MAX_DEPTH", 2)
    endless = job("endless")(lambda: current_run().gather("all", iter(lambda: square.part(1), None))).dispatch()
    deep = total.dispatch(2)
    worker.work()

    assert "has over 4 parts" in run(endless).reason
    assert "nested 2 deep" in run(deep).reason
    assert states("square") == []
    with pytest.raises(BadInput, match="takes no `unique`"):
        square.using(unique="key").part(1)
