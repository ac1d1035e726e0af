"""The backend for `django.tasks`, with real workers."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from taskflow.hosting import settings
from tests.support.django_project import APPS, database_of, write_project
from tests.support.site import ROOT

pytest.importorskip("django.tasks", reason="Django 6 has it")

NO_SERVICE = dict.fromkeys(["APP_ENV", "APP_KEY", "MAIL_URL", "DATABASE_URL"])
TASKS = {"default": {"BACKEND": "taskflow.django.Backend"}}
ELSEWHERE = """
    from django.tasks import task

    @task
    async def {name}(number):
        return number * 2
"""
WAIT = """
import time
from shop.{name} import {name}

result = {name}.enqueue(21)
while {waits} and not result.is_finished:
    time.sleep(0.1)
    result.refresh()
print(result.status)
"""


def test_guides_example_runs_as_it_stands(site):
    page = (ROOT / "engine/docs/django-tasks.md").read_text()
    files = dict(re.findall(r"```python\n# (\S+\.py)\n(.*?)```", page, re.DOTALL))
    added = files.pop("settings.py")
    apps = [each for each in (*APPS, "shop") if each != "taskflow.django"]
    env = write_project(database_of("shop.db"), files, INSTALLED_APPS=apps) | NO_SERVICE
    Path("shop/settings.py").write_text(Path("shop/settings.py").read_text() + added)
    commands = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].replace("python", sys.executable).splitlines()
    migrate, work, demo = map(shlex.split, commands)

    assert site.run(*migrate, **env).returncode == 0
    worker = site.start(*work[:-1], "--processes", 1, **env)
    shown = site.run(*demo, **env)

    assert "The total is 7" in shown.stdout, shown.stderr
    assert "is new to this worker" not in worker.log


def test_worker_finds_a_task_in_any_module(postgres, site):
    files = {f"shop/{name}.py": ELSEWHERE.format(name=name) for name in ("early", "late", "removed")}
    env = write_project(database_of(settings().database_url), files, TASKS=TASKS) | NO_SERVICE
    manage = (sys.executable, "manage.py")

    def enqueue(*names, waits):
        done = site.run(*manage, "shell", "-c", "".join(WAIT.format(name=it, waits=waits) for it in names), **env)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()[-1]

    enqueue("early", "removed", waits=False)
    Path("shop/removed.py").unlink()
    worker = site.start(*manage, "taskflow", "queue:work", "--processes", 1, **env)
    assert enqueue("early", "late", waits=True) == "SUCCESSFUL"

    assert re.findall(r"The job (\S+) is new to this worker", worker.log) == ["task:shop.late.late"]
    assert "Cannot load the job task:shop.removed.removed, so its runs wait. ModuleNotFoundError" in worker.log
    name = settings().database_url.rpartition("/")[2]
    assert postgres.sql("SELECT job, state FROM taskflow_runs ORDER BY id", name) == [
        ("task:shop.early.early", "done"),
        ("task:shop.removed.removed", "queued"),
        ("task:shop.early.early", "done"),
        ("task:shop.late.late", "done"),
    ]


def test_test_case_sees_and_executes_its_tasks(site):
    files = {
        "shop/tasks.py": """
            from django.tasks import task
            from shop.models import Order

            @task
            def count():
                return Order.objects.count()

            @task
            async def acount():
                return await Order.objects.acount()
        """,
        "shop/tests.py": """
            from asgiref.sync import async_to_sync
            from django.test import TestCase
            from shop.models import Order
            from shop.tasks import acount, count
            from taskflow import aresult_of
            from taskflow.testing import LedgerMixin

            class Tasks(LedgerMixin, TestCase):
                def test_both_kinds(self):
                    Order.objects.create()
                    results = [count.enqueue(), acount.enqueue()]
                    run_id = int(results[0].id.split("-")[0])
                    with self.assertRaisesRegex(TimeoutError, "still queued"):
                        async_to_sync(aresult_of)(run_id, timeout=0.05)
                    self.ledger.work()
                    for each in results:
                        each.refresh()
                        self.assertEqual(each.return_value, 1)
                    self.assertEqual(async_to_sync(aresult_of)(run_id), 1)
        """,
    }
    env = write_project(database_of("shop.db"), files, TASKS=TASKS) | NO_SERVICE
    tested = site.run(sys.executable, "manage.py", "test", **env)

    assert (tested.returncode, "Ran 1 test" in tested.stderr) == (0, True), tested.stderr
