"""Everything through a real PgBouncer in transaction mode, with no setting but its address."""

import pytest
from flask import Flask
from sqlalchemy import create_engine, func, make_url, select, text
from sqlalchemy.orm import Session

from shared.settings import settings
from taskflow import Host, clock, current_run, job
from taskflow.database import engine, reading
from taskflow.database.autocommit import execute_alone
from taskflow.database.naming import connection_name
from taskflow.database.pools import Pool
from taskflow.flask import TaskFlow
from taskflow.hosting.keys import generate_key
from taskflow.ledger import claiming
from taskflow.ledger.leases import WORKER, Lease
from taskflow.monitoring.job_figures import figures_by_job
from taskflow.worker.keeper.orders import keepers_orders
from tests.support.keepers import keepers_connection
from tests.support.ledger import all_runs, work_off
from tests.support.people import bearer, person
from tests.support.site import answers, configure
from tests.support.waiting import wait_for

#: psycopg prepares a statement once it has executed it five times.
OFTEN = 12


def on_each_server_connection(query, count=3):
    """What another of the pooler's clients would find. It opens that many, if there are fewer."""
    other = create_engine(settings().database_url)
    connections = [other.connect() for _ in range(count)]
    found = {each.scalar(text(query)) for each in connections}
    for each in connections:
        each.close()
    other.dispose()
    return found


def left_prepared():
    return on_each_server_connection("SELECT count(*) FROM pg_prepared_statements", 10) != {0}


def test_whole_service_works_whatever_the_databases_defaults(pgbouncer, postgres, redis, site, taskflow):
    name = postgres.new_database()
    for setting in ("DateStyle = German", "IntervalStyle = iso_8601"):
        postgres.sql(f"ALTER DATABASE {name} SET {setting}")
    configure(DATABASE_URL=pgbouncer.url(postgres.url(name)))
    assert "Applied" in taskflow("migrate")
    daemons = [site.worker(wait=False), site.start("periodiq", "beat.main")]
    api = site.web("--workers", 1)
    api.headers.update(bearer(person()))
    for daemon in daemons:
        site.ready(daemon)

    for number in range(OFTEN):
        task = {"title": f"Task {number}", "due_at": "2030-01-02T03:04:05Z"}
        assert api.post("/api/v1/tasks", json=task).status_code == 201
        assert api.get("/api/v1/tasks").status_code == 200
    download = api.post("/api/v1/exports").headers["Location"] + "/download"
    wait_for(lambda: answers(api, download))
    assert api.get(download).text.count("2030-01-02") == OFTEN

    taskflow("doctor")
    assert not left_prepared()
    for daemon in daemons:
        daemon.terminate()
    assert [daemon.wait(60) for daemon in daemons] == [0, 0]
    assert [each.log for each in site.processes if "WARNING" in each.log or "ERROR" in each.log] == []


def test_keeper_renews_on_whichever_connection_it_gets(pgbouncer):
    on_each_server_connection("SELECT 1")
    lease = Lease(WORKER)
    lease.renew()
    orders = keepers_orders(lease, may_kill=False)
    connection = keepers_connection()
    assert [connection.execute(*orders["renew"]) for _ in range(OFTEN)] == [[(False,)]] * OFTEN


@pytest.fixture(params=["psycopg", "psycopg2"])
def theirs(pgbouncer, monkeypatch, request):
    """The engine of an app that has adopted TaskFlow."""
    monkeypatch.setattr(Host, "test_folder", None)
    on_each_server_connection("SELECT 1")
    theirs = create_engine(make_url(settings().database_url).set(drivername=f"postgresql+{request.param}"))
    theirs.connect().close()  # as an app that creates its tables first
    app = Flask("shop")
    app.config["TASKFLOW_KEY"] = generate_key()
    TaskFlow(app, theirs)
    yield theirs
    theirs.dispose()


def test_adopting_app_dispatches_in_its_own_transactions(theirs):
    ship = job("ship")(lambda: None)
    for _ in range(OFTEN):
        with Session(theirs) as db, db.begin():
            ship.using(db=db).dispatch()
    work_off()
    assert [each.state for each in all_runs()] == ["done"] * OFTEN


def test_lone_dispatches_steps_and_prefetches_work_and_leave_nothing_behind(theirs, parts, monkeypatch):
    monkeypatch.setattr(claiming, "IDLE_SECONDS", 1000)
    flow = job("flow")(lambda: current_run().step("100%s", len, "é"))
    worker, most_held = parts(threads=1, prefetch=3), 0
    for _ in range(OFTEN):
        flow.dispatch()
    while messages := worker.take():
        most_held = max(most_held, len(worker.prefetch))
        while messages:
            worker.execute(*messages.values())
            messages = worker.handed_over()

    assert (engine().driver, most_held) == (theirs.driver, 3)
    assert figures_by_job(clock.now())["flow"].outcomes == {"done": OFTEN}
    planner = "SELECT current_setting('plan_cache_mode') || ' ' || current_setting('enable_seqscan')"
    assert (on_each_server_connection(planner, 10), left_prepared()) == ({"auto on"}, False)


def test_upkeep_has_its_limits_and_its_name_and_leaves_no_setting_behind(pgbouncer, postgres):
    postgres.sql(f"ALTER DATABASE {engine().url.database} SET IntervalStyle = iso_8601")
    asked = "SELECT current_setting('lock_timeout') || ' ' || current_setting('IntervalStyle')"
    assert on_each_server_connection(asked) == {"0 iso_8601"}
    for _ in range(3):
        pool = Pool(deadline=5)
        with pool.in_use(), reading() as db:
            assert (db.scalar(text("SHOW lock_timeout")), db.scalar(text("SHOW jit"))) == ("100ms", "off")
            # A frozen process's transactions are found by it.
            assert db.scalar(text("SHOW application_name")) == connection_name()
        with pool.in_use():
            assert execute_alone(select(func.current_setting("lock_timeout")), {}) == [("100ms",)]
        pool.close()
    assert on_each_server_connection(asked) == {"0 iso_8601"}
