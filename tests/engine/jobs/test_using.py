"""The options of one dispatch."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import select

from taskflow import clock, job
from taskflow.base.errors import BadInput
from taskflow.database import transaction
from taskflow.ledger.claims import Ending
from taskflow.ledger.tables import tags
from taskflow.ledger.transitions import expire
from taskflow.operations import control
from taskflow.worker.inline import run_in_caller
from tests.support.ledger import all_runs, attempts, change, claim, end, output, run

PAST = datetime(2020, 1, 1, tzinfo=UTC)


@pytest.fixture
def index():
    @job("index", backoff=timedelta(minutes=10), tags=["customer"])
    def index(version: int = 0, customer: int = 7) -> None:
        print(version)

    return index


def test_waiting_run_takes_the_newest_arguments_and_its_delay_starts_again(database, index):
    first = index.using(debounce="doc", delay=10).dispatch(1)
    assert index.using(debounce="doc", delay=100).dispatch(2) == first
    assert index.using(debounce="other").dispatch(3) != first

    assert run(first).run_at - run(first).created_at >= timedelta(seconds=100)
    run_in_caller(first)
    assert output(first) == "2\n"


def test_debouncing_puts_a_run_off_no_longer_than_max_wait(index):
    first = index.using(debounce="doc", delay=10, max_wait=timedelta(minutes=1)).dispatch()
    index.using(debounce="doc", delay=100, max_wait=timedelta(minutes=1)).dispatch()
    assert run(first).run_at - run(first).created_at == timedelta(minutes=1)


def test_running_run_gets_one_successor_which_waits_for_its_end(database, index, parts):
    debounced = index.using(debounce="doc")
    running, worker = claim(debounced.dispatch(0)), parts()
    with ThreadPoolExecutor(4) as pool:
        [successor] = set(pool.map(debounced.dispatch, range(1, 9)))
    debounced.dispatch(9)

    assert (successor != running.run_id, worker.take()) == (True, {})
    assert "end of the run before it" in run(successor).reason
    end(running)
    worker.execute(*worker.take().values())
    worker.settle()
    assert output(successor) == "9\n"


def test_older_arguments_never_run_after_or_beside_newer_ones(index, parts):
    debounced, worker = index.using(debounce="doc"), parts()
    running = claim(debounced.dispatch(0))
    successor = debounced.dispatch(1)
    end(running, Ending.FAILED, "Broken")
    change(running.run_id, run_at=PAST)

    assert list(worker.take()) in ([running.run_id], [successor])
    assert worker.take() == {}


def test_operator_cannot_retry_arguments_that_newer_ones_have_replaced(index, taskflow):
    debounced = index.using(debounce="doc")
    end(claim(older := debounced.dispatch(0)), Ending.PERMANENT, "Broken")
    end(claim(debounced.dispatch(1)))
    assert "stale arguments" in taskflow("queue:retry", older, code=1)


def test_at_tries_and_timeout_hold_for_one_dispatch(index):
    at = clock.now().replace(microsecond=0) + timedelta(days=30)
    run_id = index.using(at=at, tries=1, timeout=timedelta(seconds=90)).dispatch()
    assert (run(run_id).run_at, run(run_id).tries, run(index.dispatch()).tries) == (at, 1, 3)
    assert claim(run_id).timeout == 90


def test_run_that_has_expired_never_starts_and_says_why(database, index, parts):
    late = index.using(expires=PAST).dispatch()
    timely = index.using(delay=timedelta(hours=1), expires=timedelta(minutes=1)).dispatch()

    assert parts().take() == {}
    with transaction() as db:
        assert expire(db) == 1
    assert (run(late).state, run(late).cause, attempts(late)) == ("skipped", "expired", [])
    assert run(timely).expires_at - run(timely).run_at == timedelta(minutes=1)


def test_operator_can_retry_a_run_whose_time_has_since_expired(index):
    run_id = index.using(expires=600).dispatch()
    end(claim(run_id), Ending.PERMANENT, "Broken")
    change(run_id, expires_at=PAST)
    with transaction() as db:
        control.retry(db, run_id)
    run_in_caller(run_id)
    assert run(run_id).state == "done"


def test_runs_that_failed_together_come_back_apart(index):
    ids = index.using().dispatch_many([{}] * 20)
    for run_id in ids:
        end(claim(run_id), Ending.FAILED, "Broken")
    waits = [(run(each).run_at - attempts(each)[0].finished_at).total_seconds() for each in ids]
    assert 599 < min(waits) < max(waits) - 10 < 690


def test_tags_find_one_customers_runs_and_go_with_them(database, index, taskflow):
    mine = index.using(tags=["import"]).dispatch(customer=12)
    index.dispatch()

    [found] = json.loads(taskflow("runs:list", "--tag", "customer:12", "--json"))
    assert (found["id"], found["tags"]) == (mine, ["customer:12", "import"])
    end(claim(mine), Ending.PERMANENT, "Broken")
    taskflow("queue:forget", mine)
    assert all_runs(tag="import") == []


def test_enqueue_takes_every_option(index, taskflow):
    flags = "--priority -5 --tries 9 --at 2040-01-01T10:00+01:00 --expires 60 --debounce k --tags a,b --version 4"
    queued = run(int(taskflow("enqueue", "index", *flags.split())))
    assert (queued.priority, queued.tries, queued.tags) == (-5, 9, ("a", "b", "customer:7"))
    assert (queued.run_at, queued.expires_at) == tuple(datetime(2040, 1, 1, 9, each, tzinfo=UTC) for each in (0, 1))
    assert "takes a whole number" in taskflow("enqueue", "index", "--priority", "high", code=2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"priority": 101}, "priority"),
        ({"priority": "high"}, "priority"),
        ({"at": PAST.replace(tzinfo=None)}, "zone"),
        ({"at": PAST, "delay": 1}, "not both"),
        ({"unique": 1, "debounce": 1}, "not both"),
        ({"max_wait": 5}, "needs `debounce`"),
        ({"delay": timedelta(seconds=-1)}, "delay"),
        ({"tags": [1]}, "list"),
        ({"countdown": 5}, "countdown"),
    ],
)
def test_wrong_option_is_refused_with_its_cause(index, options, cause):
    with pytest.raises((BadInput, TypeError), match=cause):
        index.using(**options).dispatch()
    assert all_runs() == []


def test_run_has_the_tags_of_the_dispatch_whose_arguments_it_has(database, index):
    for customer in (1, 2):
        debounced = index.using(debounce="doc").dispatch(customer=customer)
        unique = index.using(unique="doc").dispatch(customer=customer)
    with transaction() as db:
        assert sorted(db.execute(select(tags.c.run_id, tags.c.tag))) == [
            (debounced, "customer:2"),
            (unique, "customer:1"),
        ]


def test_expiry_counts_from_when_max_wait_makes_the_run_due(index):
    for _ in range(2):
        waiting = run(index.using(debounce="doc", delay=100, max_wait=10, expires=2).dispatch())
        assert waiting.expires_at - waiting.run_at == timedelta(seconds=2)
