"""The timeouts that a role or a database has for the app's own queries."""

import threading
import time

import pytest
from sqlalchemy import event, text
from sqlalchemy.exc import DBAPIError, OperationalError

from shared.exports.formats import FORMATS
from shared.exports.layout import Layout
from shared.exports.pruning import prune_exports
from shared.exports.rows import snapshot
from shared.storage.turns import turn
from shared.tasks.filters import TaskFilter
from taskflow import migrations
from taskflow.database import engine, reading, transaction
from taskflow.database.pools import Pool
from taskflow.database.transactions import set_aside
from taskflow.history import RunFilter
from taskflow.operations.bulk import apply_to_all
from taskflow.operations.control import retry
from taskflow.schedule.built_in import housekeeping
from tests.support.keepers import keepers_connection
from tests.support.people import person, task
from tests.support.site import configure

LIMIT = 0.2
LONGER = 0.25


@pytest.fixture
def sql(postgres):
    name = engine().url.database
    return lambda statement: postgres.sql(statement, name)


def limit(sql, *names):
    """`transaction_timeout` too, on a server that has it."""
    known = {name for (name,) in sql("SELECT name FROM pg_settings")}
    settings = [name for name in (*names, "transaction_timeout") if name in known]
    sql("; ".join(f"ALTER DATABASE {engine().url.database} SET {name} = '{LIMIT}s'" for name in settings))
    configure()


def test_export_outlasts_the_roles_limits_and_the_next_query_has_them_again(sql):
    ana = person()
    task(ana, "Slow")
    slow = f"SELECT * FROM quick WHERE (SELECT pg_sleep({LONGER})) IS NOT NULL"
    sql(f"ALTER TABLE tasks RENAME TO quick; CREATE VIEW tasks AS {slow}")
    limit(sql, "statement_timeout", "idle_in_transaction_session_timeout")

    with snapshot(ana, TaskFilter(), Layout(), lambda _: None) as rows:
        assert b"Slow" in b"".join(FORMATS["csv"].write(rows))
        time.sleep(LONGER)  # as a slow storage does
    with turn("a file"):
        time.sleep(LONGER)

    with pytest.raises(DBAPIError, match="timeout"), reading() as db:
        db.execute(text("SELECT pg_sleep(5)"))


def test_pruning_and_bulk_actions_have_limits_of_their_own(sql):
    limit(sql, "statement_timeout")
    limits = set()

    @event.listens_for(engine(), "commit")
    def note(connection):
        limits.add(connection.connection.cursor().execute("SHOW statement_timeout").fetchone()[0])

    housekeeping.prune()
    list(apply_to_all(retry, RunFilter()))
    assert limits == {"5min"}
    limits.clear()
    prune_exports(7)
    assert "5min" in limits


def test_migration_outlasts_the_roles_limits_but_waits_no_longer_for_a_table(sql, monkeypatch):
    limit(sql, "statement_timeout", "lock_timeout", "idle_in_transaction_session_timeout")
    seen = []

    def upgrade(connection):
        seen.append(connection.scalar(text("SHOW lock_timeout")))
        connection.execute(text(f"SELECT pg_sleep({LONGER})"))
        time.sleep(LONGER)

    monkeypatch.setattr(migrations, "upgrade", upgrade)
    other = threading.Thread(target=migrations.migrate)
    other.start()
    migrations.migrate()
    other.join()
    assert seen == ["200ms"] * 2


def test_migration_gives_up_on_a_table_that_stays_locked(postgres, monkeypatch):
    for name, value in {"LOCK_TIMEOUT": "20ms", "RETRY_SECONDS": 0.1, "REST_SECONDS": 0}.items():
        monkeypatch.setattr(migrations, name, value)
    with transaction() as db:
        db.execute(text("LOCK taskflow_alembic_version"))
        with pytest.raises(OperationalError, match="lock timeout"), set_aside():
            migrations.migrate()


def test_upkeep_and_keeper_keep_their_idle_connections(sql):
    limit(sql, "idle_session_timeout")
    upkeep, keeper, asked = Pool(deadline=5), keepers_connection(), "SELECT pg_backend_pid()"

    def sessions():
        with upkeep.in_use(), reading() as db:
            return db.scalar(text(asked)), keeper.execute(asked, {})

    before = sessions()
    time.sleep(LONGER)
    assert sessions() == before
    upkeep.close()


def test_shared_connection_sets_nothing_for_its_session(postgres):
    """RDS Proxy would pin it."""
    changed = "SELECT name FROM pg_settings WHERE source = 'session' AND name !~ '^transaction_'"
    with reading() as db:
        assert db.scalars(text(changed)).all() == []
