import random
from datetime import timedelta

import pytest
from sqlalchemy import text, update

from taskflow import clock, history, job
from taskflow.admission.starting import note_starts
from taskflow.base.options import Rate
from taskflow.database import reading, transaction
from taskflow.ledger.claims import Ending
from taskflow.ledger.leases import WORKER, Lease
from taskflow.ledger.limit_tables import starts
from tests.support.ledger import admit, claim, end, run


def admitted(limited):
    return sorted(admit(limited))


def test_concurrency_holds_for_each_key_and_a_retry_gives_up_its_place(database):
    work = job("work", concurrency=2, concurrency_key=lambda user: user.lower())(lambda user: None)
    ana = [work.dispatch(name) for name in ("ana", "Ana", "ANA", "ana")]
    ben = work.dispatch("ben")

    assert admitted(work) == [ana[0], ana[1], ben]
    first, second = claim(ana[0]), claim(ana[1])
    assert admitted(work) == []
    end(first)
    assert admitted(work) == [ana[2]]
    end(second, Ending.FAILED, "Broken")
    assert admitted(work) == [ana[3]]


def test_rate_counts_admitted_runs_until_their_start_leaves_the_window(database):
    work = job("work", rate="2/minute")(lambda: None)
    ids = [work.dispatch() for _ in range(5)]

    assert admitted(work) == ids[:2]
    assert admitted(work) == [], "however long they wait for a worker"
    for run_id in ids[:2]:
        claimed = claim(run_id)
        with transaction() as db:
            note_starts(db, [claimed])
        end(claimed)
    assert admitted(work) == []
    with transaction() as db:
        db.execute(update(starts).values(counts_until=clock.now() - timedelta(seconds=1)))
    assert admitted(work) == ids[2:4]


def test_one_tenants_rate_holds_up_no_other(database):
    work = job("work", rate="2/minute", rate_key="tenant")(lambda tenant: None)
    busy = work.using().dispatch_many([{"tenant": 1}] * 1500)
    assert admitted(work) == busy[:2]
    quiet = [work.dispatch(2) for _ in range(3)]
    assert admitted(work) == quiet[:2]
    assert admitted(work) == []


@pytest.mark.parametrize(
    ("text", "rate", "printed"),
    [
        ("10/s", (10, 1), "10/s"),
        ("100 / Minute", (100, 60), "100/minute"),
        ("5/90 secs", (5, 90), "5/90s"),
        ("1/2 hours", (1, 7200), "1/2 hours"),
        ("5 per 60 min", (5, 3600), "5/hour"),
        ("1/7d", (1, 604800), "1/7 days"),
    ],
)
def test_rates_as_people_write_them(text, rate, printed):
    assert Rate.parse(text) == Rate.parse(printed) == Rate(*rate)
    assert str(Rate(*rate)) == printed


def test_priority_holds_across_gates_that_share_a_rate(database):
    work = job("work", concurrency=2, concurrency_key="tenant", rate="2/minute")(lambda tenant: None)
    work.using().dispatch_many({"tenant": tenant} for tenant in range(1100))
    urgent = [work.using(priority=priority).dispatch(tenant) for tenant, priority in ((1099, 50), (1100, 40))]
    assert admitted(work) == urgent


def queues_admitted(work, turns, weights):
    random.seed(1)
    for _ in range(turns):
        [run_id] = admit(work, weights=weights)
        end(claim(run_id))
        yield run(run_id).queue


@pytest.fixture
def in_two_queues(database):
    work = job("work", concurrency=1)(lambda: None)
    for queue in ("low", "high"):
        work.using(queue=queue).dispatch_many([{}] * 60)
    return work


def test_queues_share_a_limit_by_weight(in_two_queues):
    order = list(queues_admitted(in_two_queues, 60, {"high": 3, "low": 1}))
    assert 35 < order.count("high") < 55


def test_worker_leaves_places_to_the_queues_of_other_workers(in_two_queues):
    scope = {"high": 1}
    assert set(queues_admitted(in_two_queues, 10, scope)) == {"high"}
    Lease(WORKER, {"queues": ["low"]}).renew()
    assert set(queues_admitted(in_two_queues, 20, scope)) == {"high", "low"}


def test_question_why_a_run_waits_is_not_compiled(postgres):
    Lease(WORKER, {"queues": None, "jobs": ["work"]}).renew()
    run_id = job("work", concurrency=1)(lambda: None).dispatch()
    with reading() as db:
        db.execute(text("SET LOCAL jit = on"))
        assert history.get_run(db, run_id).reason == "Waits to be admitted."
        assert db.scalar(text("SHOW jit")) == "off"
