"""The `taskflow` command and its workers, for an app that is not the task service."""

import shlex
import sys
from pathlib import Path

import pytest

from taskflow.hosting.keys import generate_key

SHOP = """
import os
from flask import Flask
from sqlalchemy import create_engine
from taskflow.flask import TaskFlow

def create_app(config={}):
    app = Flask("shop")
    TaskFlow(app, create_engine(config.get("DB") or os.environ.get("DB", "sqlite:///shop.db")), modules=["chores"])
    return app
"""
LOGGING = """
from logging.config import dictConfig
handler = {"class": "logging.StreamHandler", "stream": "ext://flask.logging.wsgi_errors_stream"}
dictConfig({"version": 1, "handlers": {"wsgi": handler}, "root": {"level": "INFO", "handlers": ["wsgi"]}})
"""
LOOK = """
import chores, shop
app = shop.create_app()
app.secret_key = "its own"
with app.app_context():
    chores.sweep.using(queue="mail"){dispatch}
print(*(app.test_client().get(path).text for path in ("/ops", "/ops/metrics")))
"""


@pytest.fixture
def command(site):
    Path("shop.py").write_text(SHOP)
    Path("chores.py").write_text("from taskflow import job\nsweep = job('sweep', tries=1)(lambda: 1 / 0)\n")

    def call(line, code=0, **variables):
        given = {"TASKFLOW_KEY": generate_key(), "TASKFLOW_APP": "shop:create_app", "TASKFLOW_MODULES": None}
        result = site.run(*shlex.split(line), **given | variables)
        assert result.returncode == code, result.stdout + result.stderr
        return result.stdout + result.stderr

    return call


@pytest.mark.parametrize("module", ["shop.py", "chores.py"])
def test_worker_logs_although_the_app_uses_dict_config(command, module):
    Path(module).write_text(LOGGING + Path(module).read_text())
    command("taskflow migrate", TASKFLOW_KEY=(key := generate_key()))
    command(shlex.join([sys.executable, "-c", "import chores; chores.sweep.dispatch()"]), TASKFLOW_KEY=key)
    assert "ZeroDivisionError" in command("taskflow queue:work --stop-when-empty", TASKFLOW_KEY=key)


@pytest.mark.parametrize(
    ("name", "file"),
    [("shop", "shop.db"), ("./shop.py", "shop.db"), ("shop:create_app({'DB': 'sqlite:///given.db'})", "given.db")],
)
def test_app_is_named_as_for_the_flask_command(command, name, file):
    command("taskflow migrate", TASKFLOW_APP=name)
    assert [each.name for each in Path().glob("*.db")] == [file]


def test_commands_and_workers_load_the_env_files_that_flask_does(command):
    Path(".flaskenv").write_text("TASKFLOW_APP=shop\nDB=sqlite:///overridden.db\n")
    Path(".env").write_text(f"TASKFLOW_KEY={generate_key()}\nDB=sqlite:///chosen.db\n")
    command("taskflow migrate", TASKFLOW_APP=None, TASKFLOW_KEY=None)
    command("dramatiq taskflow.worker.main -p 1", TASKFLOW_APP=None, TASKFLOW_KEY=None, TASKFLOW_STOP_WHEN_EMPTY=0)
    assert [each.name for each in Path().glob("*.db")] == ["chosen.db"]
    command("taskflow migrate", FLASK_SKIP_DOTENV=1)
    assert Path("shop.db").exists()


def test_variable_in_an_env_file_is_filled_in_as_flask_does(command):
    Path(".env").write_text("STAGE=files\nDB=sqlite:///${STAGE}.db\n")
    command("taskflow migrate", STAGE="shells")
    program = "import flask.cli, os; flask.cli.load_dotenv(); print(os.environ['DB'])"
    (made,) = Path().glob("*.db")
    assert f"sqlite:///{made}" in command(shlex.join([sys.executable, "-c", program]), STAGE="shells")


def test_env_file_names_the_app_before_another_projects_variable_is_tried(command):
    Path(".env").write_text("TASKFLOW_APP=shop\n")
    command("taskflow migrate", TASKFLOW_APP=None, DJANGO_SETTINGS_MODULE="elsewhere.settings")
    assert Path("shop.db").exists()


def test_env_file_in_another_encoding_is_named(command):
    Path(".env").write_text("STAGE=live\n", encoding="utf-16")
    assert ".env or .flaskenv cannot be read as UTF-8" in command("taskflow migrate", code=2)


def test_task_service_reads_no_flaskenv(site):
    Path(".flaskenv").write_text("DATABASE_URL=sqlite:///flasks.db\n")
    assert (site.run("taskflow", "migrate").returncode, Path("flasks.db").exists()) == (0, False)


@pytest.mark.parametrize("name", ["migrate", "schedule:work"])
def test_forgotten_app_is_refused_and_gets_no_database_by_default(command, monkeypatch, name):
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "Set TASKFLOW_APP" in command(f"taskflow {name}", code=2, TASKFLOW_APP=None)
    assert list(Path().iterdir()) == []


def test_migrate_names_the_database_without_its_password(command, postgres):
    name = postgres.new_database()
    said = command(
        "taskflow migrate", DB=f"postgresql://postgres:hunter2@127.0.0.1:{postgres.port}/{name}?password=hunter2"
    )
    assert (f":{postgres.port}/{name}" in said, "hunter2" in said) == (True, False)


@pytest.mark.parametrize(
    ("send_mail", "dispatch", "shown"), [(None, "", False), ("print", "", True), (None, ".dispatch()", True)]
)
def test_mail_queue_is_shown_only_if_the_app_sends_mail_or_has_runs_in_it(command, send_mail, dispatch, shown):
    Path("shop.py").write_text(SHOP.replace("modules=", f"may_operate=lambda: True, send_mail={send_mail}, modules="))
    Path("look.py").write_text(LOOK.format(dispatch=dispatch))
    command("taskflow migrate", TASKFLOW_KEY=(key := generate_key()))
    seen = command(f"{sys.executable} look.py", TASKFLOW_KEY=key)
    assert ("queue=default" in seen, "queue=mail" in seen, 'queue="mail"' in seen) == (True, shown, shown)
