"""Plain and async runs share a queue, and each kind has room of its own."""

from unittest.mock import patch

import pytest
from sqlalchemy import update

from taskflow import BadInput, job
from taskflow.database import reading, transaction
from taskflow.database.schema import db_now
from taskflow.hosting import settings
from taskflow.ledger.tables import leases, runs
from taskflow.monitoring.stalls import stalls
from tests.support.jobs import quick, slow_export
from tests.support.ledger import run
from tests.support.site import configure


@pytest.fixture
def waits():
    async def wait() -> None:
        pass

    configure(WORKER_ASYNC_RUNS=5)
    return job("waits")(wait)


def all_it_takes(worker):
    taken = {}
    for _ in range(6):
        worker.claimer._look_at.clear()
        taken |= worker.take()
    return taken


@pytest.mark.parametrize("async_first", [False, True])
def test_neither_kind_waits_behind_a_backlog_of_the_other(driver, parts, waits, async_first):
    ids = {each: each.using().dispatch_many([{}] * 20) for each in (quick, waits)[:: -1 if async_first else 1]}
    worker = parts(threads=2)
    taken = all_it_takes(worker)
    assert set(taken) == {*ids[quick][:2], *ids[waits][:5]}
    assert (run(ids[quick][2]).reason, run(ids[waits][5]).reason) == (
        "Waits for a free thread.",
        "Waits because each worker has all the async runs that it may have.",
    )
    worker.execute(taken[ids[quick][0]], taken[ids[waits][0]])
    assert set(all_it_takes(worker)) == {ids[quick][2], ids[waits][5]}


def test_async_runs_of_a_slow_queue_do_not_use_its_share_of_the_threads(parts, waits):
    exports = slow_export.using().dispatch_many([{}] * 3)
    ids = waits.using(queue="exports").dispatch_many([{}] * 3)
    assert set(all_it_takes(parts(threads=2))) == {exports[0], *ids}


def test_short_async_runs_are_prefetched_and_never_pass_their_number(parts, waits):
    waits.using().dispatch_many([{}] * 60)
    worker = parts(threads=2, prefetch=20)
    worker.execute(*all_it_takes(worker).values())
    taken = all_it_takes(worker)
    assert (len(taken), len(worker.prefetch) > 0) == (5, True)
    worker.execute(taken.popitem()[1])
    assert len(worker.handed_over()) == 1


@pytest.mark.parametrize("full", ["threads", "loop"])
def test_worker_has_stalled_only_if_the_waiting_runs_kind_has_room(parts, waits, long_ago, full):
    worker, (blocked, free) = parts(threads=2), (quick, waits) if full == "threads" else (waits, quick)
    blocked.using().dispatch_many([{}] * 9)
    all_it_takes(worker)
    assert long_ago() == []
    run_id = free.dispatch()
    assert long_ago() == [run_id]


@pytest.fixture
def long_ago():
    """Returns the runs that workers would have stalled on, had nothing happened for long."""

    def stalled():
        past = db_now(-3600)
        with transaction() as db:
            db.execute(update(runs).values(run_at=past, started_at=past))
            db.execute(update(leases).values(started_at=past))
        with reading() as db:
            return [each.run_id for each in stalls(db)]

    return stalled


@pytest.mark.parametrize(("typed", "size"), [("400MB", 4e8), (" 1.5 gb ", 1.5e9), ("512Mi", 2**29), ("2GiB", 2**31)])
def test_size_is_read_as_people_write_it(typed, size):
    configure(WORKER_MAX_MEMORY=typed)
    assert settings().worker_max_memory == job("sized", max_memory=typed)(lambda: None).max_memory == size


@pytest.mark.parametrize(
    "options", [{"max_memory": 500}, {"max_memory": "500"}, {"max_memory": "1GB", "isolated": False}, {"isolated": 1}]
)
def test_unclear_isolation_is_refused(options):
    with pytest.raises(BadInput, match=r"max_memory|isolated"):
        job("unclear", **options)(lambda: None)


def test_runs_behind_a_blocked_front_take_only_their_queues_turns(parts, waits):
    quick.using(queue="bulk").dispatch_many([{}] * 5)
    worker = parts(threads=1, queues=["urgent:3", "bulk:1"])
    all_it_takes(worker)
    for queue in ("bulk", "urgent"):
        waits.using(queue=queue).dispatch_many([{}] * 80)
    queues = []
    while len(queues) < 80:
        worker.claimer._look_at.clear()
        worker.execute(*(taken := worker.take().values()))
        queues += [each.options["queue"] for each in taken]
    assert 15 <= queues.count("bulk") <= 25


def test_plain_starts_cost_a_queue_none_of_its_turns_at_the_async_room(parts, waits):
    quick.using(queue="mixed").dispatch_many([{}] * 200)
    for queue in ("mixed", "async"):
        waits.using(queue=queue).dispatch_many([{}] * 100)
    worker, running, queues = parts(threads=8), {}, []
    for ending in (quick, waits) * 12:
        running |= all_it_takes(worker)
        ended = [running.pop(run_id) for run_id, each in running.copy().items() if each.actor_name == ending.name]
        worker.execute(*ended)
        queues += [each.options["queue"] for each in ended if ending is waits]
    assert 20 <= queues.count("mixed") <= 40


def test_threads_are_filled_with_batches_at_once_although_async_runs_are_prefetched(parts, waits):
    index = job("index", batch=2)(lambda items: None)
    waits.using(queue="async").dispatch_many([{}] * 60)
    worker = parts(threads=3, prefetch=20)
    worker.execute(*all_it_takes(worker).values())
    all_it_takes(worker)
    index.using().dispatch_many([{"items": 0}] * 20)
    worker.sweep()
    claiming, rests = worker.pipeline.claiming, []
    while not (taken := worker.handed_over()) and len(rests) < 3:
        rests.append(claiming.perform(worker.pipeline.claim))
    assert (len(taken), rests[-1], worker.prefetch.is_low()) == (1, 0, False)
    with patch.object(claiming, "wake") as wake:
        worker.execute(*taken.values())
    assert wake.called
