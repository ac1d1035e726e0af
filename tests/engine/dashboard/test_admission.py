"""What operators see of the runs that wait to be admitted."""

import json
from pathlib import Path

import pytest
from sqlalchemy import update

from taskflow import Limit, job
from taskflow.admission.limit_control import pause_limit
from taskflow.database import transaction
from taskflow.database.schema import db_now
from taskflow.ledger.claims import Ending
from taskflow.ledger.leases import WORKER, Lease
from taskflow.ledger.tables import runs
from taskflow.schedule import operations, schedule
from tests.support.ledger import admit, change, claim, end, run
from tests.support.parts import Parts
from tests.support.people import PASSWORD, client, csrf, person


@pytest.fixture
def page_of():
    person(admin=True)
    browser = client()
    login = {"csrf": csrf(browser.get("/ops/login")), "email": "ana@example.com", "password": PASSWORD}
    browser.post("/ops/login", data=login)
    return lambda path: browser.get(f"/ops{path}").text


def test_jobs_page_has_its_options_and_the_overview_a_paused_limit(page_of):
    job("push", order_key="account", limits=[Limit("crm").by("account")])(lambda account: None)
    page = page_of("/jobs/job?name=push")
    assert "<dt>Order key</dt><dd>account</dd>" in page
    assert "<dd>crm for each account</dd>" in page
    with transaction() as db:
        pause_limit(db, "crm")
    assert "The limit crm was paused" in page_of("")


def test_failed_head_of_an_order_key_reaches_the_overview_and_the_metrics(page_of):
    apply = job("apply", order_key="account")(lambda account: None)
    Lease(WORKER, {"queues": None, "jobs": ["apply"], "threads": 1}).renew()
    first, second = apply.dispatch(1), apply.dispatch(1)
    admit(apply)
    end(claim(first), Ending.PERMANENT, "Broken")
    assert "wait behind them: apply (1)" in page_of("")
    assert 'taskflow_finding{key="order"} 1.0' in page_of("/metrics")
    assert "which has its order key and has failed for good" in page_of(f"/runs/{second}")


@pytest.mark.parametrize("options", [{}, {"rate": "1/day"}])
def test_run_of_an_entry_says_which_one_it_waits_behind(database, no_entries, options):
    schedule.job(job("report", **options)(lambda: None)).hourly()
    first, second, third = (operations.trigger("report") for _ in range(3))
    (parts := Parts()).take()
    assert run(third).reason == f"Waits for the earlier runs of its entry, behind run {first}."
    with transaction() as db:
        db.execute(update(runs).where(runs.c.id == first).values(state="done", finished_at=runs.c.started_at))
    assert run(third).reason == f"Waits for the earlier runs of its entry, behind run {second}."
    assert run(second).reason.startswith("Waits for its job's limit of 1/" if options else "Waits to be admitted")
    parts.lease.release()


def test_debounced_run_says_which_one_it_waits_behind(database):
    save = job("save")(lambda: None).using(debounce="a", delay=0.001)
    Lease(WORKER, {"queues": None, "jobs": ["save"]}).renew()
    claim(first := save.dispatch())
    change(second := save.dispatch(), run_at=db_now(-1))
    assert run(second).reason.endswith(f"debounce key. That is run {first}.")


def test_command_loads_the_job_to_say_what_its_run_waits_for(site):
    source = "from taskflow import job\nsync = job('sync', concurrency=1)(lambda: None)"
    Path("limited.py").write_text(source)
    exec(source, names := {})
    Lease(WORKER, {"queues": None, "jobs": ["sync"]}).renew()
    first, second = names["sync"].dispatch(), names["sync"].dispatch()
    admit(names["sync"])
    shown = site.run("taskflow", "runs:show", second, TASKFLOW_MODULES="limited")
    assert f"Waits for its job's limit of 1 at once, behind run {first}." in shown.stdout, shown


def test_queues_figures_count_each_run_of_a_batch_and_those_at_gates(taskflow):
    job("index", queue="search", batch=3, concurrency=1)(lambda items: None).using().dispatch_many([{"items": 1}] * 5)
    Parts().take()
    [search] = [each for each in json.loads(taskflow("queue:status", "--json")) if each["queue"] == "search"]
    assert (search["running"], search["waiting"], bool(search["oldest"])) == (3, 2, True)
