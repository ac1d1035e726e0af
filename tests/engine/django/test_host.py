"""What the engine takes from a project's settings, and its workers."""

import io
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from django.core import mail
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.transaction import atomic
from django.test import override_settings
from sqlalchemy import text

from taskflow import job, result_of
from taskflow.database import reading
from taskflow.hosting import current_host, settings
from taskflow.hosting.current import keep_host
from taskflow.hosting.keys import Undecryptable, generate_key, seal, unseal
from taskflow.ledger.requests import Request, record_alone
from taskflow.migrations import ENGINE, pending_migrations
from taskflow.monitoring.doctor import send_test_alerts
from tests.support.django_project import database_of, in_this_process, write_project
from tests.support.ledger import count_runs, reaches
from tests.support.site import ROOT


def test_key_follows_secret_key_and_its_fallbacks(make_project):
    make_project(SECRET_KEY="old")
    sealed = seal("text")
    with override_settings(SECRET_KEY="new"), pytest.raises(Undecryptable, match="to SECRET_KEY_FALLBACKS"):
        unseal(sealed)
    with override_settings(SECRET_KEY="new", SECRET_KEY_FALLBACKS=["old"]):
        assert unseal(sealed) == "text"
    with override_settings(TASKFLOW_KEY=(own := generate_key())):
        assert (unseal(sealed), settings().app_key) == ("text", own)


def test_settings_module_wins_over_the_environment_and_bad_ones_fail_the_check(make_project, monkeypatch):
    monkeypatch.setenv("TASKFLOW_HISTORY_DAYS", "2")
    monkeypatch.setenv("TASKFLOW_LEASE_SECONDS", "2")
    make_project(TASKFLOW_LEASE_SECONDS=9, TIME_ZONE="Europe/Oslo")
    assert (settings().history_days, settings().lease_seconds, settings().schedule_timezone) == (2, 9, "Europe/Oslo")
    with override_settings(TASKFLOW_DATABASE_URL="sqlite:///a.db"), pytest.raises(CommandError, match="Unset TASKF"):
        call_command("check")


def test_alerts_go_to_the_admins_through_djangos_mail(make_project):
    admins = [("Ana", "ana@example.com")]
    make_project(
        ADMINS=admins, SERVER_EMAIL="shop@example.com", EMAIL_BACKEND="django.core.mail.backends.locmem.EmailBackend"
    )
    mail.outbox = []
    assert [each.problem for each in send_test_alerts()] == [None]
    [sent] = mail.outbox
    assert (sent.to, sent.from_email, "This is a test" in sent.subject) == (
        ["ana@example.com"],
        "shop@example.com",
        True,
    )


def test_migrate_makes_the_tables_and_knows_when_the_engine_has_more(empty_database):
    with in_this_process(database_of(settings().database_url)):
        call_command("migrate", database="audit", verbosity=0)
        assert pending_migrations()
        call_command("migrate", "taskflow", verbosity=0)
        assert pending_migrations() == []
    newest = Path(ENGINE.newest_first()[0].path).name
    assert max((ROOT / "engine/taskflow/django/migrations").glob("0*.py")).name == newest


def test_command_can_be_called_from_python(make_project):
    make_project()
    job("orders:ship")(lambda: None).dispatch()
    call_command("taskflow", "runs:list", "--state", "queued", stdout=(printed := io.StringIO()))
    assert "orders:ship" in printed.getvalue()
    with pytest.raises(CommandError, match="runs:show failed"):
        call_command("taskflow", "runs:show", "99", stderr=io.StringIO())


def test_block_that_reads_and_then_writes_is_not_overtaken_by_a_worker_on_sqlite(make_project):
    shop = make_project()
    count_runs()  # which puts the file in WAL mode
    worker = threading.Thread(target=record_alone, args=([Request("a", "default", None, 1, [1], 1)],))
    with atomic():
        shop.Order.objects.count()
        worker.start()
        worker.join(0.1)
        shop.Order.objects.create()
    worker.join()
    assert (shop.Order.objects.count(), count_runs()) == (1, 1)


def test_engines_own_connections_have_the_projects_options_and_role(postgres, make_project):
    postgres.sql(f"CREATE ROLE shop_{os.getpid()} SUPERUSER")
    make_project({"OPTIONS": {"assume_role": f"shop_{os.getpid()}", "options": "-c work_mem=5MB", "pool": False}})
    with reading() as db:
        assert db.execute(text("SELECT current_user, current_setting('work_mem')")).one() == (
            f"shop_{os.getpid()}",
            "5MB",
        )


def test_daemons_thread_does_not_wait_for_djangos_pool(postgres, make_project):
    shop = make_project({"OPTIONS": {"pool": {"min_size": 1, "max_size": 1, "timeout": 1}}})
    keep_host()

    def work():
        with current_host().context():
            shop.Order.objects.create()
        connection.close()

    with atomic(), ThreadPoolExecutor(1) as thread:  # this holds the pool's only connection
        thread.submit(work).result()
        assert shop.Order.objects.count() == 1
    connection.close_pool()


JOBS = """
    import os, signal, threading
    from django.db import connection
    from shop.models import Order
    from taskflow import current_run, job

    @job("add")
    def add(freezes: bool = False) -> int:
        with current_run().completing():
            Order.objects.create(pk=current_run().id)
            if freezes and current_run().attempt == 1:
                os.killpg(0, signal.SIGSTOP)
                threading.Event().wait()  # the signal may take a moment
        return connection.connection.info.backend_pid
"""


def test_worker_outlives_its_connections_and_a_frozen_one_loses_its_locks(postgres, site, make_project):
    default = database_of(settings().database_url, CONN_MAX_AGE=None)
    variables = write_project(default, {"shop/jobs.py": JOBS})
    make_project(TASKFLOW_MODULES=[])
    work = (sys.executable, "-m", "manage", "taskflow", "queue:work", "-p1", "-t1")
    connection.cursor().execute("ALTER TABLE django_shop_order RENAME TO shop_order")

    @job("add", tries=2)
    def add(freezes: bool = False) -> int: ...

    site.start(*work, **variables)
    backend = result_of(add.dispatch(), timeout=60)
    connection.cursor().execute("SELECT pg_terminate_backend(%s, 5000)", [backend])
    assert reaches(add.dispatch()).attempt == 1

    frozen = add.dispatch(freezes=True)
    reaches(frozen, "running")
    site.start(*work, **variables)
    assert (reaches(frozen).state, reaches(frozen).attempt) == ("done", 2)
