"""Connections, when the server is silent, locked, read-only or set up in an unusual way."""

from contextlib import suppress
from select import select as readable

import pytest
from sqlalchemy import func, select, text
from sqlalchemy.exc import InternalError, OperationalError
from sqlalchemy.orm import sessionmaker

from shared.settings import settings
from taskflow import current_run, job
from taskflow.database import (
    after_commit,
    autocommit,
    cause_of,
    engine,
    lock,
    postgresql,
    reading,
    transaction,
    try_lock,
)
from taskflow.database.errors import affects_every_row, is_contention
from taskflow.database.pools import Pool, shared_pool
from taskflow.ledger.pauses import set_pause
from tests.support.ledger import change, run
from tests.support.site import configure
from tests.support.waiting import wait_for


def set_default(postgres, setting):
    postgres.sql(f"ALTER DATABASE {engine().url.database} SET {setting}")
    configure()


@pytest.mark.parametrize("session", [transaction, lambda: sessionmaker(engine()).begin()], ids=["ours", "the user's"])
def test_action_of_a_savepoint_that_rolls_back_is_dropped(database, session):
    done = []
    with session() as db:
        db.connection()
        after_commit(db, lambda: done.append("before"))
        with suppress(KeyError), db.begin_nested():
            after_commit(db, lambda: done.append("rolled back"))
            with db.begin_nested():
                after_commit(db, lambda: done.append("released into one that rolls back"))
            raise KeyError
        with db.begin_nested():
            after_commit(db, lambda: done.append("released"))
            with suppress(KeyError), db.begin_nested():
                after_commit(db, lambda: done.append("rolled back inside one that is released"))
                raise KeyError
        assert done == []
    assert done == ["before", "released"]


@pytest.mark.parametrize(
    "setting",
    [
        "default_transaction_isolation = 'serializable'",
        "default_transaction_isolation = 'repeatable read'",
        "DateStyle = 'SQL, DMY'",
        "DateStyle = 'German'",
        "IntervalStyle = 'iso_8601'",
    ],
)
def test_databases_own_defaults_change_nothing(postgres, setting):
    set_default(postgres, setting)
    configure(QUEUE_CONNECTION="sync")

    @job("work", tries=1)
    def work() -> None:
        with current_run().completing() as db:
            assert db.scalar(text("SELECT interval '1 day'")).days == 1
            # As the upkeep does when it saves a job's progress.
            postgres.sql(f"UPDATE taskflow_runs SET progress = 1 WHERE id = {current_run().id}", engine().url.database)

    assert run(work.dispatch()).state == "done"


def test_pooled_connection_that_has_gone_silent_is_replaced(proxy, monkeypatch):
    monkeypatch.setattr(postgresql, "PING_SECONDS", 1)
    configure(DATABASE_URL=proxy.url(settings().database_url))
    with reading() as db:
        first = db.scalar(select(func.pg_backend_pid()))
    proxy.silence()
    with reading() as db:
        assert db.scalar(select(func.pg_backend_pid())) != first


def test_dispatch_gives_up_on_a_silent_connection_and_passes_over_a_closed_one(postgres, proxy, monkeypatch):
    monkeypatch.setattr(autocommit, "DEADLINE_SECONDS", 1)
    monkeypatch.setattr(postgresql, "TRUSTED_SECONDS", 1000)
    configure(DATABASE_URL=proxy.url(settings().database_url), QUEUE_CONNECTION="database")
    work = job("work")(lambda: None)
    first = work.dispatch()
    proxy.silence()
    with pytest.raises(OperationalError, match="did not answer for 1 s"):
        work.dispatch()
    with engine().connect() as connection:
        pid, driver = connection.scalar(select(func.pg_backend_pid())), connection.connection.dbapi_connection
    postgres.sql(f"SELECT pg_terminate_backend({pid})")
    wait_for(lambda: readable([driver], [], [], 0)[0])
    assert work.dispatch() == first + 1


def test_both_ends_give_up_on_a_dutys_silent_transaction(proxy):
    direct = settings().database_url
    configure(DATABASE_URL=proxy.url(direct))
    pool = Pool(deadline=1)
    proxy.silence_at(b"COMMIT\0")
    with pytest.raises(OperationalError) as failure, pool.in_use(), transaction() as db:
        lock(db, "gate")
    assert (cause_of(failure.value), affects_every_row(failure.value)) == ("the database did not answer for 1 s", True)

    def free():
        with pool.in_use(), transaction() as db:
            return try_lock(db, "gate")

    wait_for(free)


def test_duty_does_not_wait_for_a_locked_row(postgres):
    run_id = job("work")(lambda: None).dispatch()
    with engine().connect() as holder:
        holder.execute(text("SELECT 1 FROM taskflow_runs FOR UPDATE"))
        with pytest.raises(OperationalError) as failure, Pool(deadline=600).in_use():
            change(run_id, tries=2)
    assert (is_contention(failure.value), affects_every_row(failure.value)) == (True, False)


def test_connection_that_turns_read_only_is_an_outage_and_is_dropped(postgres):
    with Pool(deadline=5).in_use():
        with transaction() as db:
            db.execute(text("SET default_transaction_read_only = on"))
        with pytest.raises(OperationalError, match="read-only"), transaction() as db:
            set_pause(db, "a switch")
        with transaction() as db:
            assert set_pause(db, "a switch")


def test_write_inside_reading_is_a_mistake_and_no_outage(postgres):
    with pytest.raises(InternalError), reading() as db:
        set_pause(db, "a switch")


def test_direct_connections_prepare_their_statements_and_keep_their_settings(postgres):
    set_default(postgres, "jit = on")
    upkeep = Pool(deadline=5)
    for pool in (upkeep, shared_pool()):
        for _ in range(7):
            with pool.in_use(), reading() as db:
                prepared = db.scalar(text("SELECT count(*) FROM pg_prepared_statements"))
        assert prepared
    with upkeep.autocommitter.connect() as connection:
        assert connection.scalar(text("SHOW jit")) == "off"
    upkeep.close()
