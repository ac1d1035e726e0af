from datetime import date

import pytest
from sqlalchemy import select, text

from taskflow import BadInput, Permanent, Postpone, Skip, current_run, job, result_of
from taskflow.database import reading, transaction
from taskflow.database.schema import db_now
from taskflow.database.transactions import set_aside
from taskflow.ledger.claims import Ending, Outcome
from taskflow.ledger.pauses import set_pause
from taskflow.ledger.tables import Cause, runs
from taskflow.operations import control
from tests.support.ledger import all_runs, attempts, change, count_runs, output, run
from tests.support.parts import Parts


def dispatch(batched, items):
    return batched.using().dispatch_many({"items": each} for each in items)


def work(parts, rounds=12):
    for _ in range(rounds):
        parts.execute(*parts.take().values())
    parts.settle()


def cancel(run_id):
    with transaction() as db:
        control.cancel_tree(db, run_id, "No")


def test_each_run_gives_one_item_and_gets_its_own_ending(database):
    calls = []

    @job("index", batch=5, backoff=60)
    def index(items: list[int]) -> list[date | Exception]:
        calls.append(items)
        return [date(2030, 1, 1), ValueError("bad"), Permanent("worse"), Skip("no"), Postpone("later", seconds=60)]

    ids = dispatch(index, range(5))
    work(Parts(), 2)
    assert (calls, result_of(ids[0])) == ([[0, 1, 2, 3, 4]], date(2030, 1, 1))
    endings = [(each.state, each.failures) for each in all_runs()]
    assert endings == [("done", 0), ("queued", 1), ("failed", 1), ("skipped", 0), ("queued", 0)]
    with pytest.raises(TypeError, match="items"):
        index.dispatch([1])


def test_batch_starts_when_it_is_full_or_has_waited_and_takes_one_thread_and_one_place(database):
    index = job("index", batch=3, batch_wait=60, concurrency=2)(lambda items: None)
    ids, parts = dispatch(index, range(10)), Parts(threads=4)
    running = parts.take() | parts.take() | parts.take()
    assert [[it.run_id for it in each.args[0].claim.batch] for each in running.values()] == [ids[:3], ids[3:6]]
    parts.execute(*running.values())
    work(parts, 4)
    assert [each.state for each in all_runs()] == ["done"] * 9 + ["queued"]
    assert "for more items: its batch has 1 of 3" in run(ids[-1]).reason
    change(ids[-1], run_at=db_now(-61))
    work(parts, 1)
    assert run(ids[-1]).state == "done"


def batches_of_a_round(parts):
    parts.round()
    return [[it.run_id for it in each.args[0].claim.batch] for each in parts.handed_over().values()]


def bypassing(batched, items):
    """A worker that has just ended the first batch, and whose admission does nothing further."""
    ids, parts = dispatch(batched, items), Parts()
    parts.execute(*parts.take().values())
    return ids, parts


@pytest.mark.parametrize("batch_wait", [0, 60])
def test_short_batch_is_followed_without_admission_by_those_that_are_full(database, batch_wait):
    ids, parts = bypassing(job("index", batch=3, batch_wait=batch_wait)(lambda items: None), range(11))
    assert [batches_of_a_round(parts) for _ in range(3)] == [[ids[3:6]], [ids[6:9]], []]
    assert [each.state for each in all_runs()] == ["done"] * 3 + ["running"] * 6 + ["queued"] * 2
    assert count_runs(runs.c.state == "running", ~runs.c.awaits_limit) == 2, "each counts as one"
    assert parts.sweeper.hurried, "and admission takes over"


def test_batch_that_another_worker_is_claiming_is_passed_over_and_fills_no_other(postgres):
    ids, parts = bypassing(job("index", batch=3, batch_wait=60)(lambda items: None), range(11))
    with transaction() as db:
        db.execute(select(runs.c.id).where(runs.c.id.in_(ids[3:6])).with_for_update())
        with set_aside():
            assert [batches_of_a_round(parts) for _ in range(2)] == [[ids[6:9]], []]


@pytest.mark.parametrize("policy", [{"concurrency": 1}, {"rate": "2/hour"}])
def test_short_batch_is_followed_by_no_other_past_a_limit(database, policy):
    _, parts = bypassing(job("index", batch=2, **policy)(lambda items: None), range(8))
    assert [batches_of_a_round(parts) for _ in range(2)] == [[], []]


def test_batches_that_follow_each_other_take_no_more_than_the_free_threads(database):
    ids, parts = bypassing(job("index", batch=2)(lambda items: None), range(20))
    assert [len(batches_of_a_round(parts)) for _ in range(6)] == [1, 1, 1, 1, 0, 0]
    assert run(ids[10]).state == "queued"


def test_batches_that_follow_each_other_hold_up_no_other_job_line_or_suspect(database):
    calls, other = [], job("other")(lambda: None)
    index = job("index", batch=2)(lambda items: calls.append(items))
    ids, parts = bypassing(index, range(100))
    assert batches_of_a_round(parts) == [ids[2:4]]
    change(ids[4], suspect=True)
    others = [other.dispatch(), index.using(queue="other").dispatch(-1), ids[4]]
    taken = {}
    for _ in range(5):
        taken |= (running := parts.take())
        parts.execute(*running.values())
    assert taken.keys() >= set(others)
    assert [4] in calls


@pytest.mark.parametrize("low_batch", [{}, {"batch": 2}])
def test_batches_of_a_higher_priority_keep_their_thread_from_a_backlog(driver, low_batch):
    def nothing(items=()):
        pass

    low, index = job("low", priority=-1, **low_batch)(nothing), job("index", batch=2, priority=5)(nothing)
    backlog, ids, parts = dispatch(low, range(8)), dispatch(index, range(6)), Parts(threads=1)
    started, running = [], parts.take()
    for _ in range(8):
        started += running
        parts.execute(*running.values())
        parts.round()  # and admission is too slow to let in the next
        running = parts.handed_over()
    assert started[:4] == [*ids[::2], backlog[0]]


def test_batches_of_a_lower_priority_do_not_follow_those_of_a_higher_past_other_runs(database):
    index, other = job("index", batch=2)(lambda items: None), job("other", priority=3)(lambda: None)
    later, first = dispatch(index, range(4)), index.using(priority=5).dispatch_many([{"items": 0}] * 4)
    between, parts, started = other.dispatch(), Parts(threads=1), []
    for _ in range(10):
        started += (running := parts.take())
        parts.execute(*running.values())
    assert started == [*first[::2], between, *later[::2]]


def test_batches_and_what_follows_them_keep_their_queues_turn_beside_prefetched_runs(database):
    index, plain = job("index", batch=2, priority=5)(lambda items: None), job("plain")(lambda: None)
    others, parts = plain.using(queue="other").dispatch_many([{}] * 60), Parts(threads=1, prefetch=3)
    ids, after, started = dispatch(index, range(6)), plain.dispatch(), []
    while after not in started and len(started) < 40:
        parts.sweep()
        for _ in range(3):
            parts.round()
        [(run_id, message)] = parts.handed_over().items()
        started.append(run_id)
        parts.execute(message)
    assert [each for each in started if each not in others] == [*ids[::2], after]


def test_batch_has_its_first_runs_place_among_the_runs_of_other_jobs(database):
    index, other = job("index", batch=2)(lambda items: None), job("other")(lambda: None)
    before, ids, after = other.dispatch(), dispatch(index, range(4)), other.using().dispatch_many([{}] * 2)
    parts, started = Parts(threads=1), []
    for _ in range(5):
        started += (running := parts.take())
        parts.execute(*running.values())
    assert started == [before, *ids[::2], *after]


def test_paused_queue_stops_the_batches_that_follow_each_other(database):
    _, parts = bypassing(job("index", batch=2)(lambda items: None), range(8))
    with transaction() as db:
        set_pause(db, "queue:default")
    assert batches_of_a_round(parts) == []


def test_batch_that_raises_is_split_until_the_bad_item_fails_alone(database):
    done, failed = [], []

    @job("index", batch=8, batch_wait=60, tries=1)
    def index(items: list[int]):
        assert 5 not in items
        done.extend(items)

    index.on_failure(lambda error, items: failed.append(items))
    dispatch(index, range(8))
    work(Parts())
    assert (sorted(done), failed) == ([0, 1, 2, 3, 4, 6, 7], [5])
    assert [each.failures for each in all_runs(job="index")] == [0, 0, 0, 0, 0, 1, 0, 0]
    assert attempts(1)[0].reason == "Its batch of 8 was split. It raised AssertionError."


def test_batch_that_times_out_is_split_at_no_cost_but_to_a_run_with_one_try(database):
    index = job("index", batch=3)(lambda items: None)
    dispatch(index, [1, 2])
    index.using(tries=1).dispatch(3)
    [message] = (parts := Parts()).take().values()
    message.args[0].end(Outcome(Ending.FAILED, "It timed out.", cause=Cause.TIMEOUT))
    parts.store()
    assert [(each.state, each.failures) for each in all_runs()] == [("queued", 0), ("queued", 0), ("failed", 1)]


@pytest.mark.parametrize("returned", [[1], {"a": 1}])
def test_return_that_fits_no_item_fails_all_without_another_call(returned):
    calls = []
    dispatch(job("index", batch=2)(lambda items: calls.append(items) or returned), [1, 2])
    work(Parts(), 3)
    assert (calls, {each.state for each in all_runs()}) == ([[1, 2]], {"failed"})
    assert "one for each item" in run(2).reason


@pytest.mark.parametrize("cancelled", [0, 1])
def test_completing_finishes_all_with_its_writes_and_keeps_none_for_a_cancelled_one(database, cancelled):
    @job("index", batch=3)
    def index(items: list[int]) -> list[int]:
        with current_run().completing() as db:
            db.execute(text("INSERT INTO seen VALUES (:item)"), [{"item": each} for each in items])
        return [-each for each in items]

    with transaction() as db:
        db.execute(text("CREATE TABLE seen (item INTEGER)"))
    ids = dispatch(index, [0, 1, 2])
    running = (parts := Parts()).take()
    cancel(ids.pop(cancelled))
    parts.execute(*running.values())
    work(parts, 3)
    with reading() as db:
        assert db.scalars(text("SELECT item FROM seen ORDER BY item")).all() == [1 - cancelled, 2]
    assert [(result_of(each), run(each).failures) for each in ids] == [(cancelled - 1, 0), (-2, 0)]


def test_cancel_of_the_first_run_lets_the_others_go_on(database):
    first, second = dispatch(job("index", batch=2)(lambda items: None), [1, 2])
    [message] = (parts := Parts()).take().values()
    cancel(first)
    parts.monitor._compare_with_the_ledger([message.args[0]])
    parts.pipeline.audit_at = 0
    parts.round()
    parts.execute(message)
    parts.store()
    assert [(each.state, each.attempt) for each in all_runs()] == [("cancelled", 1), ("done", 1)]
    assert run(second).reason is None


@pytest.mark.parametrize("cancelled", [0, 1])
def test_batch_that_returns_nothing_finishes_all_but_a_cancelled_run(database, cancelled):
    ids, parts = dispatch(job("index", batch=3)(lambda items: None), range(3)), Parts()
    parts.execute(*parts.take().values())
    cancel(ids[cancelled])
    parts.settle()
    assert [each.state for each in all_runs()] == ["cancelled" if it == cancelled else "done" for it in range(3)]
    assert not parts.pipeline.completer


def test_one_items_secret_does_not_show_on_anothers_page():
    @job("index", batch=2, tries=1)
    def index(items: list[dict[str, str]]):
        print(seen := [each["password"] for each in items])
        return [ValueError(seen), None]

    first, _ = dispatch(index, [{"password": "first-secret"}, {"password": "other-secret"}])
    work(Parts(), 1)
    assert "other-secret" not in f"{output(first)} {run(first)} {attempts(first)}"
    assert "ValueError" in attempts(first)[0].traceback


def test_what_cannot_be_a_batch_is_refused():
    def text_for_a_list(items: str): ...

    with pytest.raises(BadInput, match="takes one parameter"):
        job("two", batch=2)(lambda items, more: None)
    with pytest.raises(BadInput, match="items is a list"):
        job("text", batch=2)(text_for_a_list).signature.check()
    dispatch(job("steps", batch=2)(lambda items: current_run().step("a", print)), [1])
    work(Parts(), 1)
    assert "has no steps" in run(1).reason


@pytest.mark.processes
def test_ledger_of_a_test_makes_batches(ledger):
    calls = []
    dispatch(job("index", batch=2, batch_wait=60)(lambda items: calls.append(items)), range(3))
    assert (len(ledger.work()), calls) == (3, [[0, 1], [2]])
