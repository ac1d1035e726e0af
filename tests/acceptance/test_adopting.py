"""Someone else's Flask app, outside the checkout, follows the engine's guide with only the engine installed."""

import json
import re
import signal
import textwrap
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.floors import engines_requirements, floors, project
from tests.support.installing import install, install_beside
from tests.support.site import ROOT
from tests.support.waiting import wait_for

GUIDE = (ROOT / "engine/docs/flask.md").read_text()
SETUP, JOBS, VIEW = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
[COMMANDS] = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)

# Its packages and tables have the names that the task service has too.
SHOP = {
    "shared/__init__.py": "OWNER = 'shop'",
    "api/__init__.py": "",
    "api/app.py": "OWNER = 'shop'",
    "shop/__init__.py": "",
    "shop/models.py": """
        from flask_sqlalchemy import SQLAlchemy

        db = SQLAlchemy()

        class User(db.Model):
            __tablename__ = "users"
            id = db.Column(db.Integer, primary_key=True)

        class Order(db.Model):
            __tablename__ = "tasks"
            id = db.Column(db.Integer, primary_key=True)
            paid = db.Column(db.Boolean, default=False)
            shipped = db.Column(db.Boolean, default=False)
    """,
    "shop/app.py": """
        import os
        from flask import Flask
        from flask_login import LoginManager, current_user
        from flask_migrate import Migrate
        import api.app, shared
        from shop.models import db

        assert api.app.OWNER == shared.OWNER == "shop"
        app = Flask(__name__)
        app.config.update(SQLALCHEMY_DATABASE_URI=os.environ["SHOP_DATABASE"], SECRET_KEY="the shop's")
        LoginManager(app).user_loader(lambda _: None)
        db.init_app(app)
        Migrate(app, db)
    """,
    "order.py": """
        import sys
        from shop.app import app
        from shop.jobs import ship
        from shop.models import Order, db

        with app.app_context():
            if sys.argv[1] == "list":
                print([each.shipped for each in db.session.query(Order)], app.test_client().get("/ops").status_code)
            else:
                order_id = db.session.merge(Order(id=1)).id
                db.session.commit()
                exec(open("view.py").read().replace("commit()", sys.argv[1] + "()"))
    """,
    "typed.py": """
        from shop.jobs import ship

        ship.dispatch(1)
        ship.dispatch("one")
        ship.using(queue="slow").dispatch(order=1)
    """,
    # A job's signature depends on none of these, and reading them is most of mypy's work.
    "mypy.ini": """
        [mypy-alembic.*,cryptography.*,flask.*,flask_sqlalchemy.*,psycopg.*,pydantic.*,redis.*,rich.*,sqlalchemy.*]
        follow_imports = skip
    """,
    "test_shop.py": """
        from shop.app import app
        from shop.jobs import ship
        from shop.models import Order, db

        def test_order_is_shipped(ledger):
            with app.app_context():
                db.create_all()
                order_id = db.session.merge(Order(id=1)).id
                db.session.commit()
                exec(open("view.py").read())
                assert ledger.dispatched(ship) == [{"order_id": 1}]
                ledger.work()
                assert db.session.get_one(Order, 1).shipped
    """,
}


#: An app of late 2023. It has none of the libraries that only the engine needs.
OLDER_PINS = """
    alembic==1.12.0 click==8.1.7 cryptography==41.0.5 flask==3.0.0 itsdangerous==2.1.2 jinja2==3.1.2 markupsafe==2.1.3
    opentelemetry-api==1.21.0 prometheus-client==0.18.0 psycopg2-binary==2.9.9 redis==5.0.0 rich==13.6.0
    sqlalchemy==2.0.23 tzdata==2023.3 werkzeug==3.0.0
"""
LIBRARIES = ["flask-sqlalchemy>=3.1", "flask-migrate>=4.1", "flask-login>=0.6.3", "pytest>=8"]


@pytest.mark.slow
@pytest.mark.parametrize(("age", "first"), [("new", "the engine's"), ("old", "the shop's")])
def test_shop_adopts_the_engine_by_its_guide(site, postgres, tmp_path_factory, age, first):
    folder = tmp_path_factory.mktemp("installed")
    if age == "new":
        programs = install(folder, "wheel", part="engine", also=[*LIBRARIES, "psycopg[binary]", "mypy"])
    else:
        programs, moved = install_beside(folder, LIBRARIES + OLDER_PINS.split())
        assert moved == set()
    for name, text in (SHOP | {"shop/jobs.py": JOBS, "view.py": VIEW}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(textwrap.dedent(text) + (SETUP if name == "shop/app.py" else ""))
    # It means psycopg to SQLAlchemy 2.1 and psycopg2 to 2.0, and each shop has only its own.
    url = postgres.url(postgres.new_database()).replace("postgres:", "postgresql:", 1)
    variables = dict.fromkeys(["PYTHONPATH", "TASKFLOW_MODULES", "APP_KEY", "DATABASE_URL"]) | {
        "PATH": f"{programs}:/usr/bin:/bin",
        "SHOP_DATABASE": url,
        "FLASK_APP": "shop.app",
    }

    def sh(line, code=0, **more):
        result = site.run("sh", "-ec", line, **variables | more)
        assert result.returncode == code, result.stdout + result.stderr
        return result.stdout + result.stderr

    export, migrate, work, beat = (re.sub(r" *[&#].*", "", line) for line in COMMANDS.splitlines())
    variables |= dict(line.split("=", 1) for line in sh(f"{export}; env | grep ^TASKFLOW_").split())
    theirs = "flask db init && flask db migrate && flask db upgrade"
    sh(f"{migrate} && {theirs}" if first == "the engine's" else f"{theirs} && {migrate}")
    assert "No new upgrade operations" in sh("flask db check")

    sh("python order.py rollback && python order.py commit")
    assert [each["job"] for each in json.loads(sh("taskflow runs:list --json"))] == ["orders:ship"]
    daemons = [site.start("sh", "-c", f"exec {line}", **variables) for line in (f"{work} -p 1", beat)]
    wait_for(lambda: "schedule:call" in daemons[0].log, what="the entry has run")  # asking by command is costly
    wait_for(lambda: '"done"' in sh("taskflow runs:list --schedule count --json"))
    assert sh("python order.py list").splitlines()[0] == "[True] 403"
    for daemon in daemons:
        daemon.signal_group(signal.SIGTERM)
        assert (daemon.wait(60), "Traceback" in daemon.log) == (0, False), daemon.log

    assert "1 passed" in sh("pytest -q test_shop.py", SHOP_DATABASE="sqlite://")
    assert "may be a real one" in sh("pytest -q test_shop.py", code=1)
    if age == "old":
        assert "start it with postgresql+psycopg2://" in sh("taskflow runs:list", code=2, TASKFLOW_DATABASE_URL=url)
        url = url.replace("postgresql:", "postgresql+psycopg2:")
    assert "orders:ship" in sh("taskflow runs:list", TASKFLOW_DATABASE_URL=url)
    if age == "new":
        report = sh("mypy typed.py --follow-imports=silent", code=1)
        assert set(re.findall(r"typed.py:(\d+): error", report)) == {"5", "6"}, report
    [packages] = programs.parent.glob("lib/*/site-packages")
    [record] = packages.glob("taskflow*.dist-info/RECORD")
    assert {re.split(r"[/_]", line)[0] for line in record.read_text().splitlines()} == {"..", "taskflow"}


@pytest.mark.slow
def test_engine_installs_from_the_repository(site, tmp_path_factory):
    programs = install(tmp_path_factory.mktemp("installed"), "git", part="engine")
    assert len(site.run(programs / "taskflow", "key:generate", PYTHONPATH=None).stdout.strip()) >= 43


def test_engines_readme_fits_on_one_screen():
    assert len((ROOT / "engine/README.md").read_text().splitlines()) <= 50


def test_whole_product_declares_all_that_the_engine_needs():
    engine, whole = (list(map(Requirement, project(each)["project"]["dependencies"])) for each in ("engine", ""))
    declared, lowest = {each.name: each for each in whole}, floors(map(str, whole))
    for each in engine:
        caps = {limit for limit in each.specifier if limit.operator != ">="}
        assert caps <= set(declared[each.name].specifier)
        assert each.extras <= declared[each.name].extras
        assert Version(lowest[each.name]) in each.specifier
    assert not [each for each in whole + engine if each.name.startswith("taskflow")]


def test_each_library_of_the_engine_has_a_floor_for_the_tests_to_hold():
    assert {Requirement(each).name for each in engines_requirements()} == floors(engines_requirements()).keys()
