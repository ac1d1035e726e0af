"""The engine in an app that is not the task service."""

import re
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from flask import Flask, current_app, redirect, url_for
from flask_login import AnonymousUserMixin
from flask_wtf import CSRFProtect
from sqlalchemy import Engine, create_engine, event, insert, text
from sqlalchemy.event import registry
from sqlalchemy.orm import Session
from sqlalchemy.pool import NullPool
from werkzeug.local import LocalProxy

from taskflow import current_run, job
from taskflow.base.errors import BadInput, Refused
from taskflow.flask import TaskFlow
from taskflow.hosting.keys import generate_key
from taskflow.migrations import migrate
from tests.support.ledger import all_runs, run, work_off

pytestmark = pytest.mark.usefixtures("as_outside_pytest")
DRIVERS = ("psycopg", "psycopg2")


@pytest.fixture(params=["memory", "sqlite", *(pytest.param(each, marks=pytest.mark.processes) for each in DRIVERS)])
def url(request):
    if request.param in ("memory", "sqlite"):
        return "sqlite:///:memory:" if request.param == "memory" else "sqlite:///shop.db"
    server = request.getfixturevalue("postgres")
    return server.url(server.new_database()).replace("postgres:", f"postgresql+{request.param}:", 1)


def test_run_commits_or_rolls_back_with_the_apps_session_and_runs_in_its_context(make_shop, url):
    shop, seen = make_shop(url, config={"TASKFLOW_QUEUE_CONNECTION": "sync"}), []

    @job("ship")
    def ship(order_id: int) -> None:
        seen.append((current_app.name, shop.db.session.get_one(shop.Order, order_id).id == order_id))

    with shop.app.app_context():
        session = shop.db.session
        for end in (session.rollback, session.commit):
            session.add(order := shop.Order())
            ship.using(db=session).dispatch(order.id)
            with suppress(KeyError), session.begin_nested():
                ship.using(db=session, unique="x").dispatch(order.id)
                raise KeyError
            assert seen == []
            end()
    assert (seen, [each.state for each in all_runs()]) == ([("shop", True)], ["done"])


def test_apps_own_session_can_commit_with_the_runs_finish(make_shop, url):
    shop, follow = make_shop(url), job("follow")(lambda: None)

    @job("ship", backoff=0)
    def ship() -> None:
        shop.db.session.add(shop.Order())
        with current_run().completing(shop.db.session):
            follow.dispatch()
            assert current_run().attempt == 2

    ship.dispatch()
    work_off()
    with shop.app.app_context():
        assert (shop.db.session.query(shop.Order).count(), [each.state for each in all_runs()]) == (1, ["done"] * 2)


def test_session_on_another_database_is_refused(make_shop, url, postgres):
    make_shop(url)
    work = job("work")(lambda: None)
    # Both have TaskFlow's tables too.
    for other in ("sqlite:///storage/taskflow.db", "postgresql" + postgres.url(postgres.template)[8:]):
        with Session(create_engine(other, poolclass=NullPool)) as db, pytest.raises(BadInput, match="No worker would"):
            work.using(db=db).dispatch()


def test_dispatch_that_would_wait_for_its_own_threads_lock_is_refused(make_shop):
    shop, work = make_shop("sqlite:///shop.db"), job("work")(lambda: None)
    with shop.app.app_context():
        shop.db.session.query(shop.Order).all()
        work.dispatch()
        shop.db.session.add(shop.Order())
        shop.db.session.flush()
        with pytest.raises(Refused, match="one write lock"):
            work.using(at_once=True).dispatch()


def test_plain_engines_own_way_of_connecting_is_followed(postgres):
    name = postgres.new_database()
    postgres.sql("CREATE SCHEMA shop", name)
    theirs = create_engine("postgresql://", connect_args={"options": "-c search_path=shop"}, poolclass=NullPool)
    address = {"host": "127.0.0.1", "port": postgres.port, "user": "postgres", "dbname": name}
    event.listen(theirs, "do_connect", lambda _dialect, _record, _arguments, given: given.update(address))
    app = Flask("shop")
    app.config["TASKFLOW_KEY"] = generate_key()
    TaskFlow(app, theirs)
    migrate()
    with Session(theirs) as db, db.begin():
        job("work")(lambda: None).using(db=db).dispatch()
    work_off()
    assert postgres.sql("SELECT state FROM shop.taskflow_runs", name) == [("done",)]


@pytest.mark.parametrize(
    ("may_operate", "status"),
    [
        (None, 403),
        (lambda: False, 403),
        (lambda: object().is_admin, 403),
        (lambda: "a".isupper, 403),
        (lambda: ("Log in", 401), 403),
        (AnonymousUserMixin, 403),
        (lambda: LocalProxy(AnonymousUserMixin), 403),
        (lambda: ["guest"], 403),
        (lambda: 401, 403),
        (lambda: redirect("/login"), 302),
        (lambda: 1, 200),
        (lambda: True, 200),
    ],
)
def test_dashboard_opens_only_when_the_app_says_so(make_shop, may_operate, status):
    client = make_shop(may_operate=may_operate).app.test_client()
    assert {client.get(path).status_code for path in ("/ops", "/ops/runs", "/ops/schedule", "/ops/metrics")} == {status}


def test_proxy_from_may_operate_counts_as_what_it_stands_for(make_shop):
    answer = AnonymousUserMixin()
    client = make_shop(may_operate=lambda: LocalProxy(lambda: answer)).app.test_client()
    assert "must return True or False, not a AnonymousUserMixin" in client.get("/ops").text
    answer = True
    assert client.get("/ops").status_code == 200


def test_dashboard_works_under_another_path_and_the_apps_own_form_guard(make_shop):
    shop = make_shop(may_operate=lambda: True, dashboard_path="admin/jobs/")
    CSRFProtect(shop.app)
    client, run_id = shop.app.test_client(), job("work")(lambda: None).dispatch()
    pages = [client.get(path, base_url="http://localhost/shop").text for path in ("/admin/jobs", "/admin/jobs/runs/1")]
    links = set(re.findall(r'(?:href|action|src)="(/[^"]*)', "".join(pages)))
    assert links
    assert [link for link in links if not link.startswith("/shop/admin/jobs")] == []

    cancel = f"/admin/jobs/runs/{run_id}/cancel"
    assert client.post(cancel).status_code == 403
    assert client.post(cancel, data={"csrf": re.search(r'name="csrf" value="(.+?)"', pages[0])[1]}).status_code == 303
    assert run(run_id).state == "cancelled"


def test_apps_own_alembic_would_not_drop_the_engines_tables(make_shop):
    shop = make_shop()
    with shop.app.app_context():
        shop.db.session.execute(text("CREATE TABLE forgotten (id)"))
        changes = compare_metadata(MigrationContext.configure(shop.db.session.connection()), shop.db.metadata)
    assert [(kind, table.name) for kind, table in changes] == [("remove_table", "forgotten")]


def test_bad_setting_is_named_as_the_app_spells_it(make_shop):
    with pytest.raises(BadInput, match=r"TASKFLOW_KEY is not set.*TASKFLOW_LEASE_SECONDS should be"):
        make_shop(config={"TASKFLOW_KEY": None, "TASKFLOW_LEASE_SECONDS": "soon"})


def test_importing_the_engine_changes_nothing_global(site):
    script = """
import logging, os, sys, threading
import dramatiq.broker
from sqlalchemy import Engine, event
from sqlalchemy.orm import Session

def state():
    listeners = [len(getattr(Session().dispatch, name)) for name in ("after_commit", "after_transaction_end")]
    root = logging.getLogger()
    return (dict(os.environ), sys.path[:], sys.stdout, root.handlers[:], root.level, listeners,
            Engine._has_events, dramatiq.broker.global_broker, threading.active_count())

before = state()
import taskflow, taskflow.flask, taskflow.history, taskflow.migrations, taskflow.schedule, taskflow.testing
assert state() == before
assert not {"shared", "api", "workers", "cli"} & sys.modules.keys()
"""
    result = site.run(sys.executable, "-c", script)
    assert result.returncode == 0, result.stderr


def test_program_with_no_app_uses_the_engine_from_settings_alone(site):
    Path("chores.py").write_text("from taskflow import job\nsweep = job('sweep')(lambda: print('swept'))\n")
    alone = {"TASKFLOW_KEY": generate_key(), "TASKFLOW_MODULES": "chores", "TASKFLOW_DATABASE_URL": "sqlite:///own.db"}
    queue = [("taskflow", "migrate"), (sys.executable, "-c", "import chores; chores.sweep.dispatch()")]
    work = [("taskflow", *line.split()) for line in ("queue:work --stop-when-empty", "runs:show 1", "jobs:list")]
    results = [site.run(*command, **alone) for command in queue + work]
    assert [each.stderr for each in results if each.returncode] == []
    printed = "".join(each.stdout for each in results)
    assert ("swept" in printed, "tasks:remind" in printed) == (True, False)


@pytest.mark.parametrize(
    ("server_name", "link"), [(None, "https://shop.example:8443/eu/cart"), ("own.example", "http://own.example/cart")]
)
def test_job_builds_urls_and_requests_are_routed_as_before(make_shop, server_name, link):
    shop, seen = make_shop(config={"TASKFLOW_URL": "https://shop.example:8443/eu", "SERVER_NAME": server_name}), []
    shop.app.add_url_rule("/cart", "cart", lambda: url_for("cart", _external=True))
    job("work")(lambda: seen.append(url_for("cart"))).dispatch()
    work_off()
    assert (seen, shop.app.config["SERVER_NAME"]) == ([link], server_name)
    assert server_name or shop.app.test_client().get("/cart").text == "http://localhost/cart"


def test_session_may_read_another_bind_but_not_write_to_it(make_shop, url):
    shop, work = make_shop("sqlite:///main.db", config={"SQLALCHEMY_BINDS": {"audit": url}}), job("work")(lambda: None)
    with shop.app.app_context():
        session = shop.db.session
        session.execute(insert(shop.Audit))
        with pytest.raises(BadInput, match="Commit those changes first"):
            work.using(db=session).dispatch()
        session.rollback()

        work.using(db=session).dispatch()
        session.add(shop.Audit())
        with pytest.raises(BadInput, match="Commit those changes first"):
            session.commit()
        session.rollback()

        assert session.query(shop.Audit).count() == 0
        work.using(db=session).dispatch()
        session.commit()
        session.add_all([shop.Audit(), shop.Order()])  # with no run, it is the app's own affair
        session.commit()
    assert len(all_runs()) == 1


def test_engine_or_session_at_the_address_of_a_freed_one_is_prepared_anew(make_shop, monkeypatch):
    def address(target):
        return 1 if isinstance(target, Engine | Session) else id(target)

    monkeypatch.setattr(registry, "id", address, raising=False)
    work, sessions = job("work")(lambda: None), []
    for name in ("first", "second"):
        shop = make_shop(f"sqlite:///{name}.db", config={"TASKFLOW_QUEUE_CONNECTION": "sync"})
        with shop.app.app_context():
            sessions.append(session := shop.db.session())  # so that the listeners of the first live on
            run_id = work.using(db=session).dispatch()
            session.commit()
            assert run(run_id).state == "done"

            work.using(db=session).dispatch()
            session.add(shop.Audit())
            with pytest.raises(BadInput, match="Commit those changes first"):
                session.commit()
            session.rollback()

            with shop.db.engine.begin() as connection:
                connection.execute(insert(shop.Order))
                with pytest.raises(Refused, match="one write lock"):
                    work.using(at_once=True).dispatch()


def test_session_in_autocommit_is_refused(make_shop, url):
    shop = make_shop(url, config={"SQLALCHEMY_ENGINE_OPTIONS": {"isolation_level": "AUTOCOMMIT"}})
    work = job("work")(lambda: None)
    with shop.app.app_context():
        with pytest.raises(BadInput, match="AUTOCOMMIT"):
            work.using(db=shop.db.session).dispatch()
        with Session(shop.db.engine.execution_options(isolation_level="SERIALIZABLE")) as db:
            work.using(db=db).dispatch()
    assert all_runs() == []


def test_plain_engines_write_lock_gets_the_same_advice():
    app, theirs, work = Flask("shop"), create_engine("sqlite:///shop.db", poolclass=NullPool), job("work")(lambda: None)
    app.config["TASKFLOW_KEY"] = generate_key()
    TaskFlow(app, theirs)
    migrate()
    with Session(theirs) as db:
        db.connection().exec_driver_sql("CREATE TABLE orders (id)")
        work.dispatch()
        db.connection().exec_driver_sql("INSERT INTO orders VALUES (1)")
        with pytest.raises(Refused, match=r"using\(db=db.session\)"):
            work.dispatch()
