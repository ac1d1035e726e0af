"""`taskflow.testing`, for an app on either database."""

from datetime import timedelta
from pathlib import Path

import pytest
from flask import Flask
from sqlalchemy import create_engine, select, update
from sqlalchemy.pool import NullPool

from taskflow import clock, current_run, job
from taskflow.base.errors import Refused
from taskflow.flask import TaskFlow
from taskflow.hosting import current_host
from taskflow.hosting.keys import generate_key
from taskflow.ledger import transitions
from taskflow.ledger.leases import WORKER, Lease
from taskflow.ledger.tables import runs
from taskflow.migrations import for_tests
from taskflow.schedule import schedule
from taskflow.testing import fresh_ledger
from tests.support.ledger import all_runs, count_runs, run

pytestmark = pytest.mark.usefixtures("app")


@pytest.fixture
def app(database, request, no_entries):
    server = request.getfixturevalue("postgres") if database == "postgres" else None
    url = "postgresql" + server.url(server.new_database())[8:] if server else "sqlite:///shop.db"
    made = Flask("shop")
    made.config.update(TASKFLOW_KEY=generate_key(), TASKFLOW_QUEUE_CONNECTION="sync")
    TaskFlow(made, create_engine(url, poolclass=NullPool))
    schedule.job(job("hourly")(lambda: None)).hourly()
    return made


def test_nothing_runs_until_it_is_worked_off_and_then_all_that_follows_does(ledger):
    child = job("child")(lambda number: None)
    job("parent")(lambda: child.dispatch(7)).dispatch()
    assert (ledger.dispatched("parent"), ledger.dispatched(child)) == ([{}], [])
    assert [(each.job, each.state) for each in ledger.work()] == [("parent", "done"), ("child", "done")]
    assert ledger.dispatched(child) == [{"number": 7}]


def test_moving_time_on_brings_delays_retries_and_slots_in_order(ledger, monkeypatch):
    monkeypatch.setattr(transitions, "JITTER", 0)
    began, seen = clock.now(), []

    @job("work", backoff=600)
    def work() -> None:
        seen.append(round((clock.now() - began) / timedelta(minutes=1)))
        assert current_run().attempt == 2

    work.using(delay=3600).dispatch()
    assert ledger.work() == []
    ledger.advance(hours=3, allow_failures=True)
    assert (seen, [each.state for each in ledger.runs("hourly")]) == ([60, 70], ["done"] * 3)


def test_job_that_raises_fails_the_test_with_its_traceback(ledger):
    job("work")(lambda: 1 / 0).dispatch()
    with pytest.raises(pytest.fail.Exception, match="ZeroDivisionError"):
        ledger.work()


def test_each_test_starts_empty_and_a_ledger_in_real_use_is_left_alone(app, tmp_path):
    work = job("work")(lambda: None)
    for _ in range(2):
        with fresh_ledger(current_host(), tmp_path) as ledger:
            work.dispatch()
            assert (len(ledger.runs()), clock.shift) == (1, timedelta())
            ledger.advance(minutes=1)
    work.dispatch()
    current_host().under_test = False  # as in any process but pytest
    real = work.dispatch()
    with pytest.raises(Refused, match=r"may be a real one.*drop the database"), fresh_ledger(current_host(), tmp_path):
        pass
    assert run(real).state == "done"


def test_ledger_that_comes_into_real_use_loses_only_the_tests_runs_and_takes_no_more(app, tmp_path):
    work = job("work")(lambda: None)
    with fresh_ledger(current_host(), tmp_path):
        work.dispatch()
        with current_host().engine.begin() as connection:
            real = connection.scalar(select(runs.c.id))
            connection.execute(update(runs).values(request_id=None))
        work.dispatch()
    assert [each.id for each in all_runs()] == [real]

    for_tests.check_again()  # as when the next test begins, which has no `ledger`
    with pytest.raises(Refused, match="may be a real one, and nothing was written"):
        work.dispatch()
    assert count_runs() == 1


def test_ledger_with_a_worker_and_no_runs_is_in_real_use(app, tmp_path):
    with fresh_ledger(current_host(), tmp_path):
        lease = Lease(WORKER)
        lease.id = "elsewhere:1:abc"
        lease.renew()
    for_tests.check_again()
    with pytest.raises(Refused, match="rows in taskflow_leases"):
        job("work")(lambda: None).dispatch()


def test_run_of_a_test_is_not_executed_outside_tests(ledger):
    called = []
    run_id = job("work")(lambda: called.append(True)).dispatch()
    current_host().under_test = False
    ledger.work()
    assert (called, run(run_id).state, "A test dispatched" in run(run_id).reason) == ([], "skipped", True)


@pytest.mark.processes
def test_shell_entry_is_executed_only_when_the_test_asks(app, tmp_path):
    schedule.exec("touch touched").hourly().name("touch")
    for asks in (False, True, False):
        with fresh_ledger(current_host(), tmp_path) as ledger:
            if asks:
                ledger.allow_shell("touch")
            [state] = [each.state for each in ledger.advance(hours=1) if each.schedule == "touch"]
        assert (state, Path("touched").exists()) == ("done" if asks else "skipped", asks)
        Path("touched").unlink(missing_ok=True)
