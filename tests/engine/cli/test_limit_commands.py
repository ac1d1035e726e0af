import json

import pytest

from taskflow import Limit, broker, job
from taskflow.admission.starting import note_starts
from taskflow.database import reading, transaction
from taskflow.database.schema import db_now
from taskflow.ledger import start_window
from taskflow.ledger.leases import WORKER, Lease
from taskflow.ledger.limit_tables import starts
from taskflow.ledger.shared_limits import postpone
from tests.support.ledger import admit, claim, end, run

CRM = Limit("crm", concurrency=3, rate="9/day")


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """How long each command has waited for the starts that were under way."""
    monkeypatch.setattr(start_window, "time", type("Time", (), {"sleep": (waited := []).append}))
    return waited


def under(*limits, name="push"):
    return job(name, limits=limits)(lambda account=1: None)


def start(run_id):
    claimed = claim(run_id)
    with transaction() as db:
        note_starts(db, [claimed])
    return claimed


def listed(taskflow, *fields):
    return [tuple(each[name] for name in fields) for each in json.loads(taskflow("limits:list", "--json"))]


def test_list_counts_a_run_that_is_admitted_as_waiting_until_it_starts(database, taskflow):
    push, _ = under(CRM), under(CRM, name="pull")
    ids = push.using().dispatch_many([{}] * 6)
    push.using(delay=60).dispatch()
    admit(push)
    end(start(ids[0]))
    start(ids[1])
    figures = listed(taskflow, "name", "concurrency", "rate", "changed", "running", "starts", "waiting", "jobs")
    assert figures == [("crm", 3, "9/day", False, 1, 2, 4, ["pull", "push"])]


def test_list_gives_a_keyed_limits_busiest_key_beside_the_whole(database, taskflow):
    push = under(CRM, CRM.by("account"))
    ids = [push.dispatch(account) for account in (1, 2, 2)]
    admit(push)
    start(ids[1])
    assert listed(taskflow, "by_key", "running", "waiting") == [(False, 1, 2), (True, 1, 2)]
    assert f"that of run {ids[1]}: 1 running, 1 start, 1 waiting" in taskflow("limits:list")


def test_pause_takes_back_places_and_resume_ends_postponements_too(database, taskflow, waits):
    Lease(WORKER, {"queues": None, "jobs": ["push"]}).renew()
    run_id = (push := under(CRM)).dispatch()
    assert admit(push) == [run_id]
    assert (taskflow("limits:pause", " CRM "), waits) == ("The limit crm is paused.\n", [start_window.START_SECONDS])
    assert (admit(push), run(run_id).reason) == ([], "Waits because the limit crm is paused.")
    with transaction() as db:
        postpone(db, {("crm", ""): 60})
    assert "paused, postponed until 2" in taskflow("limits:list")
    taskflow("limits:resume", "crm")
    assert admit(push) == [run_id]
    assert "neither paused nor postponed" in taskflow("limits:resume", "crm")


@pytest.mark.parametrize("lower", [("--concurrency", 2), ("--rate", "2 / Day")])
def test_lower_terms_hold_for_runs_that_were_admitted_already(database, taskflow, lower):
    ids = (push := under(CRM)).using().dispatch_many([{}] * 4)
    assert admit(push) == ids[:3]
    start(ids[0])
    taskflow("limits:set", "crm", *lower)
    assert (admit(push), listed(taskflow, "changed")) == ([ids[1]], [(True,)])
    assert taskflow("limits:set", "crm", "--reset") == "The limit crm allows 3 at once and a rate of 9/day.\n"
    assert (admit(push), listed(taskflow, "changed")) == (ids[1:3], [(False,)])


def test_one_term_changes_alone_and_earlier_starts_count_for_no_longer_than_the_new_window(database, taskflow):
    run_id = (push := under(CRM)).dispatch()
    admit(push)
    start(run_id)
    taskflow("limits:set", "crm", "--rate", "5/7day")
    assert "7 at once and a rate of 5/7 days" in taskflow("limits:set", "crm", "--concurrency", 7)
    taskflow("limits:set", "crm", "--rate", "5/minute")
    with reading() as db:
        assert db.scalars(starts.select().with_only_columns(starts.c.counts_until <= db_now(60))).all() == [True]


def test_process_without_the_job_can_pause_its_limit_and_says_what_runs_wait_for(taskflow):
    Lease(WORKER, {"queues": None, "jobs": ["push"]}).renew()
    first, second, third = (push := under(Limit("crm", concurrency=1))).using().dispatch_many([{}] * 3)
    admit(push)
    start(first)
    del broker.actors["push"]
    assert f"or the limit crm, behind run {first}. " in run(third).reason
    assert run(third).reason.endswith(f"Run {second} is the first in its line.")
    taskflow("limits:pause", "crm")
    assert run(second).reason == "Waits because the limit crm is paused."
    assert listed(taskflow, "running", "waiting", "paused") == [(1, 2, True)]


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("limits:pause crn", 1, "No limit is named 'crn'. Did you mean crm?"),
        ("limits:resume mail", 1, "`taskflow limits:list` shows them all"),
        ("limits:set crm", 2, "Give --concurrency, --rate or --reset"),
        ("limits:set crm --concurrency 0", 2, "concurrency must be a whole number from 1"),
        ("limits:set crm --rate fast", 2, "rate must read like"),
    ],
)
def test_mistakes_change_nothing(taskflow, words, code, said):
    under(CRM)
    assert said in taskflow(*words.split(), code=code)
    assert listed(taskflow, "changed", "paused") == [(False, False)]


def test_list_of_jobs_has_their_options(taskflow):
    job("index", batch=5, batch_wait=2, fair_key=lambda items: 1, limits=[CRM.by("items")])(lambda items: None)
    [index] = [each for each in json.loads(taskflow("jobs:list", "--json")) if each["name"] == "index"]
    assert [index[each] for each in ("batch", "batch_wait", "fair_key", "order_key")] == [5, 2, "<lambda>()", None]
    assert index["limits"] == [{"name": "crm", "key": "items", "concurrency": 3, "rate": "9/day"}]
