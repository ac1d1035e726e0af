from pathlib import Path
from types import SimpleNamespace

import pytest
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from taskflow import Host
from taskflow.flask import TaskFlow
from taskflow.hosting.keys import generate_key
from taskflow.migrations import migrate


@pytest.fixture
def as_outside_pytest(monkeypatch):
    monkeypatch.setattr(Host, "test_folder", None)


@pytest.fixture
def make_shop():
    made = []

    def make(url="sqlite://", *, config=None, **options):
        app, db = Flask("shop", instance_path=str(Path.cwd())), SQLAlchemy()
        app.config.update(SQLALCHEMY_DATABASE_URI=url, SECRET_KEY="its own", TASKFLOW_KEY=generate_key())
        app.config.update(config or {})

        class Order(db.Model):
            id = db.Column(db.Integer, primary_key=True)
            shipped = db.Column(db.Integer, default=0)

        class Audit(db.Model):
            __bind_key__ = "audit"
            id = db.Column(db.Integer, primary_key=True)

        app.config.setdefault("SQLALCHEMY_BINDS", {"audit": "sqlite://"})
        db.init_app(app)
        with app.app_context():
            db.create_all()
            made.extend(db.engines.values())
        TaskFlow(app, db, **options)
        migrate()
        return SimpleNamespace(app=app, db=db, Order=Order, Audit=Audit)

    yield make
    for engine in made:
        engine.dispose()


@pytest.fixture(params=["sqlite", "postgres", "redis"])
def driver(request):
    """The `database` driver on each database, and then Redis with PostgreSQL."""
    if request.param != "sqlite":
        request.getfixturevalue("postgres")
    return request.getfixturevalue("redis") if request.param == "redis" else None
