"""An adopter's own pytest runs, with and without the fixture `ledger`."""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from redis import Redis

from taskflow.hosting.keys import generate_key

SHOP = """
import os
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from taskflow import job
from taskflow.flask import TaskFlow

db, taskflow = SQLAlchemy(), TaskFlow()

class Order(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    shipped = db.Column(db.Boolean, default=False)
    note = db.Column(db.Text)

@job("ship")
def ship(order_id: int) -> None:
    db.session.get_one(Order, order_id).shipped = True
    db.session.commit()

def order():
    db.session.add(new := Order())
    ship.using(db=db.session).dispatch(new.id)
    db.session.commit()
    return "ordered"

def create_app(url=os.environ["DB"]):
    app = Flask("shop")
    app.config.update(SQLALCHEMY_DATABASE_URI=url, TESTING=True)
    db.init_app(app)
    taskflow.init_app(app, db)
    app.add_url_rule("/order", view_func=order)
    return app
"""
CONFTEST = """
import os, pytest
from shop import *

unused = create_app("sqlite:///unused.db")

@pytest.fixture(scope=os.environ.get("SCOPE", "function"))
def app():
    with (app := create_app()).app_context():
        db.create_all()
        yield app
        db.session.remove()
        db.drop_all()
"""
MIXED = """
from shop import *
from taskflow.database import transaction
from taskflow.ledger.pauses import set_pause

def test_rolled_back(app):
    ship.using(db=db.session).dispatch(1)
    db.session.rollback()

def test_view(app):
    assert app.test_client().get("/order").text == "ordered"
    ship.dispatch(1)
    with transaction() as own:
        set_pause(own, "maintenance")

def test_with_ledger(app, ledger):
    app.test_client().get("/order")
    assert [each.state for each in ledger.work()] == ["done"]

def test_another_app():
    with create_app("sqlite://").app_context():
        ship.dispatch(1)

test_view_again = test_view
"""
STALE = """
from shop import *

def test_it(app, ledger):
    order()
    found = db.session.query(Order).one()
    found.note = "not flushed"
    ledger.work()
    assert (found.note, found.shipped) == ("not flushed", True)
"""
OUTER = """
import pytest
from shop import *

@pytest.fixture(autouse=True)
def rolled_back(app):
    with (engine := db.engine).connect() as connection, connection.begin() as outer:
        db.engines[None] = connection
        db.session.configure(join_transaction_mode="create_savepoint")
        yield
        db.session.remove()
        outer.rollback()
        db.engines[None] = engine

def test_view(app):
    order()

def test_with_ledger(app, ledger):
    order()
    with pytest.raises(Exception, match="let this test commit for real"):
        ledger.dispatched(ship)
"""
REAL = """
from shop import *
from taskflow.database import transaction
from taskflow.ledger.pauses import set_pause

create_app()
with transaction() as own:
    """


@pytest.fixture
def url(database, request):
    server = request.getfixturevalue("postgres") if database == "postgres" else None
    return "postgresql" + server.url(server.new_database())[8:] if server else f"sqlite:///{Path.cwd()}/shop.db"


@pytest.fixture
def run_tests(site):
    Path("shop.py").write_text(SHOP)
    Path("conftest.py").write_text(CONFTEST)

    def call(text, code=0, **variables):
        Path("test_shop.py").write_text(text)
        result = site.run(sys.executable, "-m", "pytest", "-q", "test_shop.py", TASKFLOW_MODULES=None, **variables)
        assert result.returncode == code, result.stdout + result.stderr
        return result.stdout

    return call


def test_tests_with_and_without_the_ledger_mix_run_after_run(run_tests, url):
    for scope in ("function", "session"):
        run_tests(MIXED, DB=url, SCOPE=scope)
    assert not Path("instance/unused.db").exists()


def test_app_in_memory_needs_no_key_and_reaches_no_other_database_nor_redis(run_tests, redis):
    run_tests(MIXED, DB="sqlite://", TASKFLOW_DATABASE_URL="sqlite:///real.db", TASKFLOW_REDIS_URL=redis.url)
    with Redis.from_url(redis.url) as client:
        assert (Path("real.db").exists(), client.keys()) == (False, [])


@pytest.mark.parametrize(
    ("use", "rows"),
    [
        ("set_pause(own, 'queue:mail')", "switches WHERE name = 'queue:mail'"),
        ("ship.dispatch(7)", "runs WHERE request_id IS NULL"),
    ],
)
def test_real_use_of_a_database_that_tests_once_used_is_never_emptied(run_tests, site, use, rows):
    real = {"DB": f"sqlite:///{Path.cwd()}/shop.db", "TASKFLOW_KEY": generate_key()}
    run_tests("import os\ndef test_killed(app, ledger): os._exit(7)", code=7, **real)
    assert site.run(sys.executable, "-c", REAL + use, **real).returncode == 0
    report = run_tests(MIXED, code=1, **real)
    assert "Give the tests a database of their own" in report
    assert "FAILED test_shop.py::test_view " in report
    with closing(sqlite3.connect("shop.db")) as db:
        assert db.execute(f"SELECT count(*) FROM taskflow_{rows}").fetchone() == (1,)


def test_objects_show_what_a_job_committed_and_keep_their_own_changes(run_tests, url):
    run_tests(STALE, DB=url)


def test_outer_transaction_is_explained_and_suits_tests_without_the_ledger(run_tests, url):
    run_tests(OUTER, DB=url)


CASES = """
import unittest
from shop import *
from taskflow.hosting import settings
from taskflow.testing import LedgerMixin

made_at_import = create_app()

class WithLedger(LedgerMixin, unittest.TestCase):
    def setUp(self):
        self.app = create_app()
        self.enterContext(self.app.app_context())
        db.create_all()
        self.addCleanup(db.drop_all)

    def test_works(self):
        self.app.test_client().get("/order")
        self.assertEqual([each.state for each in self.ledger.work()], ["done"])
        self.assertTrue(db.session.get_one(Order, 1).shipped)

    def test_failure_of_a_job_fails_the_test(self):
        ship.dispatch(99)
        self.assertRaisesRegex(AssertionError, "NoResultFound", self.ledger.work)

class Alone(unittest.TestCase):
    def test_is_kept_apart(self):
        self.assertEqual((ship.dispatch(1), settings().app_env, settings().redis_url), (1, "testing", None))
"""


def test_unittest_gets_what_pytest_does(site):
    Path("shop.py").write_text(SHOP)
    Path("test_cases.py").write_text(CASES)
    variables = {
        "DB": f"sqlite:///{Path.cwd()}/shop.db",
        "TASKFLOW_REDIS_URL": "redis://127.0.0.1:1",
        "TASKFLOW_MODULES": None,
    }
    result = site.run(sys.executable, "-m", "unittest", **variables)
    assert ("Ran 3 tests" in result.stderr, result.returncode) == (True, 0), result.stderr
    with closing(sqlite3.connect("shop.db")) as db:
        assert db.execute("SELECT count(*) FROM taskflow_runs").fetchall() == [(0,)]
    turned_off = site.run(sys.executable, "-m", "unittest", TASKFLOW_TESTING="off", **variables)
    assert "TASKFLOW_KEY is not set" in turned_off.stderr


SET_UP = """
from shop import *
from taskflow.testing import LedgerMixin
import unittest

create_app()

class A(unittest.TestCase):
    def test_leaves_a_run(self):
        ship.dispatch(1)

class B(LedgerMixin, unittest.TestCase):
    def setUp(self):
        ship.dispatch(2)

    def test_sees_its_own(self):
        self.assertEqual(self.ledger.dispatched(ship), [{"order_id": 2}])

    test_again = test_sees_its_own

if __name__ == "__main__":
    unittest.main()
"""


@pytest.mark.parametrize("runner", [(), ("-m", "pytest")], ids=["as a script", "pytest"])
def test_case_is_kept_apart_and_sees_what_its_set_up_dispatched(site, runner):
    Path("shop.py").write_text(SHOP)
    Path("test_cases.py").write_text(SET_UP)
    result = site.run(sys.executable, *runner, "test_cases.py", DB="sqlite://", TASKFLOW_MODULES=None)
    assert result.returncode == 0, result.stdout + result.stderr


def test_program_that_goes_on_after_its_own_tests_loses_no_run(site):
    Path("shop.py").write_text(SHOP)
    Path("checks.py").write_text("from shop import *\ncreate_app()")
    program = "import unittest, shop; unittest.TestLoader().discover('.', 'checks.py'); shop.ship.dispatch(1)"
    result = site.run(sys.executable, "-c", program, DB="sqlite://", TASKFLOW_MODULES=None)
    assert "Run the tests in a process of their own" in result.stderr
