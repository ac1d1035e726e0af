"""Django projects: one in this process, whose databases change with each test, and others in folders."""

import os
import textwrap
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import django
from django.conf import settings
from django.db import connections
from django.test import override_settings
from sqlalchemy import make_url

from taskflow import Host, adopt
from taskflow.hosting import current_host

APPS = ["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions", "taskflow.django"]


def database_of(url, **more):
    """As an item of DATABASES. For SQLite it may be a path."""
    parts = make_url(url if "://" in str(url) else f"sqlite:///{url}")
    if parts.get_backend_name() == "sqlite":
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": str(Path(parts.database).absolute())} | more
    login = {"USER": parts.username, "PASSWORD": parts.password or "", "HOST": parts.host, "PORT": parts.port}
    return {"ENGINE": "django.db.backends.postgresql", "NAME": parts.database} | login | more


@contextmanager
def in_this_process(default, **changed):
    """As in production. The database `default` is migrated already, and `audit` is a second one."""
    before, folder, Host.test_folder = current_host(), Host.test_folder, None
    databases = {"default": default, "audit": database_of("audit.db")}
    if not settings.configured:
        apps = [*APPS, "tests.support.django_shop"]
        settings.configure(INSTALLED_APPS=apps, DATABASES=databases, LOGGING_CONFIG=None, SECRET_KEY="the shop's")
    _use(databases)
    try:
        with override_settings(**changed):
            django.setup()
            from taskflow.django.host import TaskFlow
            from tests.support.django_shop import models

            adopt(TaskFlow())
            for alias in databases:
                with connections[alias].schema_editor() as editor:
                    editor.create_model(models.Order)
                    editor.create_model(models.Line)
            yield SimpleNamespace(Order=models.Order, Line=models.Line)
    finally:
        _use(databases)
        Host.test_folder = folder
        adopt(before)


def _use(databases):
    for each in connections.all(initialized_only=True):
        each.close()
        del connections[each.alias]
    connections.settings = connections.configure_settings(databases)


def write_project(default, files=None, **more):
    """The project `shop`, in the working folder, with an app of the same name. Returns the variables that it needs."""
    chosen = {
        "SECRET_KEY": "the shop's",
        "INSTALLED_APPS": [*APPS, "shop"],
        "DATABASES": {"default": default},
        "DEFAULT_AUTO_FIELD": "django.db.models.AutoField",
        "TASKFLOW_LEASE_SECONDS": 4,
    }
    given = {
        "manage.py": """
            import os, sys
            from django.core.management import execute_from_command_line

            os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
            execute_from_command_line(sys.argv)
        """,
        "shop/__init__.py": "",
        "shop/models.py": Path(__file__).with_name("django_shop").joinpath("models.py").read_text(),
        "shop/settings.py": "".join(f"{name} = {value!r}\n" for name, value in (chosen | more).items()),
    }
    for name, text in (given | (files or {})).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))
    return dict.fromkeys(name for name in os.environ if name.startswith("TASKFLOW_"))
