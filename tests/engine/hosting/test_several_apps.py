"""One process that makes several apps."""

import sys
from pathlib import Path

import pytest
from flask import Flask
from sqlalchemy import create_engine
from sqlalchemy.pool import NullPool

from taskflow import job, send_signal
from taskflow.base.errors import Refused
from taskflow.database import engine
from taskflow.flask import TaskFlow
from taskflow.hosting.current import adopt_named, keep_host
from taskflow.hosting.keys import generate_key
from tests.support.ledger import count_runs

pytestmark = pytest.mark.usefixtures("as_outside_pytest")


def test_app_never_reaches_the_ledger_of_another(make_shop):
    first = make_shop("sqlite:///first.db", may_operate=lambda: True)
    last, work = make_shop("sqlite:///last.db"), job("work")(lambda: None)
    with last.app.app_context():
        run_id = work.dispatch()
    with first.app.app_context():
        for use in (work.dispatch, lambda: send_signal(run_id, "paid"), count_runs):
            with pytest.raises(Refused, match="one database in a process"):
                use()
    assert first.app.test_client().get(f"/ops/runs/{run_id}", headers={"Accept": "text/html"}).status_code == 409
    with pytest.raises(Refused, match="context of none"):
        work.dispatch()
    assert count_runs() == 1

    first.app.extensions["taskflow"].serve(first.app)
    assert work.dispatch() == 1


def test_apps_with_one_database_share_it_and_join_their_own_sessions(make_shop, database):
    url = engine().url.render_as_string(hide_password=False)
    first, _last, work = make_shop(url), make_shop(url), job("work")(lambda: None)
    with first.app.app_context():
        work.dispatch()
        first.db.session.add(first.Order())
        work.dispatch()
    work.dispatch()
    assert count_runs() == 2


def test_worker_serves_the_app_that_was_named_whatever_is_made_after_it(monkeypatch):
    shared, module = TaskFlow(), type(sys)("two_apps")

    def make(name):
        (app := Flask(name)).config["TASKFLOW_KEY"] = generate_key()
        shared.init_app(app, create_engine(f"sqlite:///{name}.db", poolclass=NullPool))
        return app

    module.first, module.last = make("first"), make("last")
    monkeypatch.setitem(sys.modules, "two_apps", module)
    monkeypatch.setattr(sys, "path", sys.path[:])
    adopt_named("two_apps:first")
    keep_host()
    make("of_a_job")
    assert (Path(engine().url.database).name, shared.app.name) == ("first.db", "first")
