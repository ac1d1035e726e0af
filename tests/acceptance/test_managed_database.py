"""A worker of an app whose password is a token, and which takes on a role and a schema as it connects."""

import signal
from pathlib import Path

import psutil

from taskflow import Host
from taskflow.migrations import migrate
from taskflow.worker.rescue import rescue
from tests.support.roles import Tenancy
from tests.support.waiting import wait_for

SHOP = """
import ctypes
from flask import Flask
from sqlalchemy import create_engine, text
from taskflow import job
from taskflow.flask import TaskFlow
from tests.support.roles import give_tokens, take_on

app, engine = Flask("shop"), create_engine({url!r}, connect_args={{"application_name": "shop"}})
app.config.update(TASKFLOW_KEY="k" * 43, TASKFLOW_LEASE_SECONDS=4)
TaskFlow(app, engine)
give_tokens(engine)
take_on(engine, {owner!r}, "shop")

@job("hog", tries=1)
def hog() -> None:
    with engine.begin() as connection:
        connection.execute(text("SELECT pg_advisory_xact_lock(1)"))
        ctypes.PyDLL(None).system(b"touch holding; exec sleep 100")
"""


def test_keeper_follows_the_token_and_a_frozen_workers_locks_are_freed(site, postgres_server, monkeypatch):
    tenancy = Tenancy(postgres_server)
    Path("tenant_shop.py").write_text(SHOP.format(url=tenancy.url, owner=tenancy.owner))
    monkeypatch.setattr(Host, "test_folder", None)
    monkeypatch.syspath_prepend(Path.cwd())
    from tenant_shop import hog

    migrate()
    worker = site.start("dramatiq", "taskflow.worker.main", "-p", 1, "-t", 1, TASKFLOW_APP="tenant_shop")
    keepers = f"SELECT pid FROM pg_stat_activity WHERE usename = '{tenancy.login}' AND application_name ~ 'keeper$'"

    def cut_the_keeper():
        before = wait_for(lambda: tenancy.sql(keepers))
        tenancy.cut_connections("% keeper")
        # Sooner than it would be told unasked.
        wait_for(lambda: tenancy.sql(keepers) not in ([], before), seconds=10, what="the keeper is back")

    wait_for(lambda: tenancy.sql(keepers))
    tenancy.new_token()
    cut_the_keeper()

    hog.dispatch()
    wait_for(Path("holding").exists)
    cut_the_keeper()  # now nobody can answer it
    [(since,)] = tenancy.sql("SELECT now()")
    wait_for(lambda: tenancy.sql(f"SELECT 1 FROM shop.taskflow_leases WHERE renewed_at > '{since}'"), seconds=20)

    shown = [worker.log, *(str([each.cmdline(), each.environ()]) for each in psutil.Process(worker.pid).children(True))]
    assert not any(token in each for token in tenancy.tokens for each in shown)

    worker.signal_group(signal.SIGSTOP)
    assert tenancy.sql("SELECT pg_try_advisory_lock(1)") == [(False,)]
    tenancy.sql("UPDATE shop.taskflow_leases SET expires_at = now() - interval '1 s'")
    assert len(rescue()) == 1
    wait_for(lambda: tenancy.sql("SELECT pg_try_advisory_lock(1)") == [(True,)], seconds=20)
