"""The findings about vacuum, on a real server. The sizes that count as many are scaled down."""

import json
from contextlib import closing

import psycopg
import pytest
from sqlalchemy import text

from taskflow.database import reading, transaction
from taskflow.hosting import settings
from taskflow.ledger import bookmarks
from taskflow.monitoring import vacuum
from taskflow.monitoring.alerts import WEBHOOK, reconcile, send_notices
from taskflow.monitoring.findings import other_findings
from tests.support.bloat import explained
from tests.support.people import client, person
from tests.support.servers import Postgres
from tests.support.site import configure
from tests.support.waiting import wait_for

MANY = 300
SNAPSHOT = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 'a private query'"


class Ledger:
    def __init__(self, server):
        self.server, self.url = server, settings().database_url
        self.name = self.url.rpartition("/")[2]
        self.options(threshold=50, scale_factor=0)

    def sql(self, statement):
        return self.server.sql(statement, self.name)

    def options(self, **given):
        self.sql(f"ALTER TABLE taskflow_runs SET ({', '.join(f'autovacuum_vacuum_{k}={v}' for k, v in given.items())})")

    def session(self, statement, database=None):
        connection = psycopg.connect(self.server.url(database or self.name), autocommit=True, application_name="report")
        connection.execute(statement)
        return closing(connection)

    def work(self, count=2 * MANY, minutes_ago=11):
        """Runs that are done, and have left an old row each."""
        [(before,)] = self.sql(dead := "SELECT pg_stat_get_dead_tuples('taskflow_runs'::regclass)")
        self.sql(
            "INSERT INTO taskflow_runs (job, queue, created_at, run_at) "
            f"SELECT 'ship', 'default', now(), now() FROM generate_series(1, {count}); "
            "UPDATE taskflow_runs SET state = 'done', started_at = now(), "
            f"finished_at = now() - interval '{minutes_ago} minutes' WHERE state = 'queued'"
        )
        wait_for(lambda: self.sql(dead)[0][0] > before)


@pytest.fixture
def ledger(postgres, monkeypatch):
    monkeypatch.setattr(vacuum, "MANY", MANY)
    monkeypatch.setattr(vacuum, "COUNT_SECONDS", 0)
    # Or a real autovacuum might come between a test's steps.
    postgres.sql("ALTER SYSTEM SET autovacuum_naptime = '1d'")
    postgres.sql("SELECT pg_reload_conf()")
    yield Ledger(postgres)
    postgres.sql("ALTER SYSTEM RESET autovacuum_naptime")
    postgres.sql("SELECT pg_reload_conf()")


def found():
    with reading() as db:
        return {each.key: f"{each.cause} {each.remedy}" for each in vacuum.vacuum_findings(db)}


def test_old_snapshot_is_named_in_an_alert_the_doctor_and_the_dashboard(ledger, pgbouncer, webhook, taskflow):
    with ledger.session(SNAPSHOT) as holder:
        ledger.work()
        remedy = f"SELECT pg_terminate_backend({holder.info.backend_pid})"
        findings = [each for each in other_findings() if each.key == "vacuum"]
        with transaction() as db:
            reconcile(db, findings, [WEBHOOK], grace=0)
        send_notices()
        [checked] = [each for each in json.loads(taskflow("doctor", "--json", code=1)) if each["check"] == "vacuum"]
        for told in (str(webhook), str(checked), client(person(admin=True)).get("/ops").text):
            assert (remedy in told, "report" in told, "open since" in told) == (True, True, True)
            assert "private" not in told
        ledger.sql(remedy[:-1] + ", 10000)")
        assert found() == {}


def test_role_that_may_not_see_other_sessions_is_told_too(ledger):
    role = f"plain_{ledger.name}"
    ledger.sql(f"CREATE ROLE {role} LOGIN; GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}")
    configure(DATABASE_URL=ledger.url.replace("postgres@", f"{role}@"))
    with ledger.session(SNAPSHOT) as holder:
        ledger.work()
        assert f"process {holder.info.backend_pid} (role 'postgres', application 'report'" in found()["vacuum"]
        ledger.sql("REVOKE SELECT ON pg_stat_activity FROM PUBLIC")
        assert found() == {}


def test_holder_that_is_new_or_keeps_little_or_nothing_is_no_finding(ledger):
    with ledger.session(SNAPSHOT, "postgres"):
        ledger.work(minutes_ago=20)
        with ledger.session(SNAPSHOT):
            assert found() == {}
            ledger.work(minutes_ago=9)
            assert found() == {}
            ledger.work(MANY // 2, minutes_ago=12)
            assert found() == {}
            ledger.work()
            assert found()["vacuum"].count("the transaction of") == 1


def test_many_runs_are_not_counted_again_in_every_round(ledger, monkeypatch):
    def rows_read():
        read = text(
            "SELECT pg_stat_get_xact_tuples_returned(indexrelid) FROM pg_index WHERE indrelid = to_regclass(:name)"
        )
        with reading() as db:
            db.execute(text("SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off"))
            before = sum(db.scalars(read, {"name": "taskflow_runs"}))
            keys = [each.key for each in vacuum.vacuum_findings(db)]
            return keys, sum(db.scalars(read, {"name": "taskflow_runs"})) - before >= MANY

    ledger.work(minutes_ago=20)
    with ledger.session(SNAPSHOT):
        ledger.work(MANY // 2, minutes_ago=12)
        monkeypatch.setattr(vacuum, "COUNT_SECONDS", 300)
        assert [rows_read(), rows_read()] == [([], True), ([], False)]
        ledger.work()
        monkeypatch.setattr(vacuum, "COUNT_SECONDS", 0)
        assert [rows_read(), rows_read()] == [(["vacuum"], True), (["vacuum"], False)]


def test_look_for_held_workflows_rests_while_suspensions_have_left_many_old_versions(ledger, monkeypatch):
    def buffers_read():
        other_findings()
        with explained() as buffers:
            other_findings()
        return sum(buffers)

    monkeypatch.setattr(bookmarks, "DEAD_ROWS_A_SECOND", 1)
    at_first = buffers_read()
    with ledger.session(SNAPSHOT):
        ledger.sql(
            "INSERT INTO taskflow_runs (job, queue, created_at, run_at, state, reason) "
            "SELECT 'ship', 'default', now(), now(), 'suspended', 'Sleeps.' FROM generate_series(1, 10000); "
            "UPDATE taskflow_runs SET state = 'queued'"
        )
        ledger.work(minutes_ago=1)
        ledger.sql("ANALYZE taskflow_runs, taskflow_entries")
        assert buffers_read() < at_first + 200
        ledger.sql("UPDATE taskflow_runs SET state = 'suspended', finished_at = NULL, cause = 'held' WHERE id = 1")
        monkeypatch.setattr(bookmarks, "MAX_REST_SECONDS", 0)
        assert "held" in [each.key for each in other_findings()]


def test_writer_in_another_database_is_blamed_and_not_the_snapshots_that_reach_back_to_it(ledger):
    with ledger.session("BEGIN; SELECT txid_current()", "postgres") as writer:
        ledger.work()
        with ledger.session(SNAPSHOT):
            told = found()["vacuum"]
        assert (told.count("the transaction of"), f"process {writer.info.backend_pid} " in told) == (1, True)


def test_prepared_transaction_is_named_with_the_statement_that_ends_it(ledger):
    ledger.sql("BEGIN; SELECT txid_current(); PREPARE TRANSACTION 'ana''s'")
    try:
        ledger.work()
        assert "`ROLLBACK PREPARED 'ana''s'`" in found()["vacuum"]
    finally:
        ledger.sql("ROLLBACK PREPARED 'ana''s'")
    assert found() == {}


def test_standbys_feedback_is_named_and_then_the_slot_that_it_leaves_behind(ledger, postgres):
    def set_on_standby(setting):
        standby.sql(f"ALTER SYSTEM SET {setting}")
        standby.sql("SELECT pg_reload_conf()")

    with closing(standby := Postgres(standby_of=postgres)), psycopg.connect(standby.url(ledger.name)) as reader:
        reader.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        set_on_standby("hot_standby_feedback = on")
        wait_for(lambda: postgres.sql("SELECT 1 FROM pg_stat_replication WHERE backend_xmin IS NOT NULL"))
        ledger.work()
        assert "the feedback of the standby" in found()["vacuum"]
        postgres.sql("SELECT pg_create_physical_replication_slot('reports')")
        set_on_standby("primary_slot_name = 'reports'")
        wait_for(lambda: "the replication slot 'reports'." in found().get("vacuum", ""))
    try:
        wait_for(lambda: "`SELECT pg_drop_replication_slot('reports')`" in found()["vacuum"])
    finally:
        postgres.sql("SELECT pg_drop_replication_slot('reports')")
    assert found() == {}


def test_autovacuum_is_behind_only_if_long_due_by_the_tables_own_options_and_nothing_holds_it(ledger, monkeypatch):
    ledger.sql("VACUUM taskflow_runs")
    with ledger.session(SNAPSHOT):
        ledger.work(minutes_ago=0)
        assert found() == {}, "a burst"
        monkeypatch.setattr(vacuum, "OVERDUE_SECONDS", 0)
        monkeypatch.setattr(vacuum, "HELD_SECONDS", 0)
        assert list(found()) == ["vacuum"]
    wait_for(lambda: "is due for a vacuum at 50." in found().get("autovacuum", ""))
    ledger.options(threshold=10 * MANY)
    assert found() == {}
    ledger.options(threshold=50)
    ledger.sql("VACUUM taskflow_runs")
    assert found() == {}


def test_autovacuum_that_is_off_is_told_once_the_table_is_not_small(ledger):
    ledger.sql("ALTER TABLE taskflow_runs SET (autovacuum_enabled = off)")
    ledger.work(MANY // 2)
    assert found() == {}
    ledger.work()
    assert "`ALTER TABLE taskflow_runs RESET (autovacuum_enabled)`" in found()["autovacuum"]
