"""Few connections: the upkeep shares two, and work waits while the server has none to spare."""

import asyncio
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from contextvars import copy_context
from dataclasses import replace

import psycopg
import pytest
from django.db import connection as django_connection
from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.exc import OperationalError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import greenlet_spawn

from shared.settings import settings
from taskflow import job
from taskflow.database import engine, full_server, pools, reading, transaction
from taskflow.database.host_engine import prepare_host_engine
from taskflow.database.other_sessions import end_transactions
from taskflow.database.pools import UpkeepPool
from taskflow.hosting import current_host
from taskflow.hosting.current import keep_host
from taskflow.ledger.claims import Ending, Outcome
from taskflow.worker import connections
from taskflow.worker.connections import SpareConnections, excuse_waits
from tests.support.async_shop import as_async
from tests.support.django_project import database_of, in_this_process
from tests.support.jobs import quick
from tests.support.ledger import run
from tests.support.site import configure
from tests.support.waiting import wait_for

LIMIT = 20
APPS = ["sqlalchemy", "asyncpg", "psycopg", "django"]


class Role:
    """The one that this process connects as. Others can take its connections."""

    def __init__(self, server):
        self._server, self._name, self._taken = server, engine().url.database, ExitStack()
        rights = "IN ROLE pg_read_all_data, pg_write_all_data"
        server.sql(f"CREATE ROLE {self._name} LOGIN CONNECTION LIMIT {LIMIT} {rights}")
        self.url = server.url(self._name).replace("postgres@", f"{self._name}@")

    def count(self):
        return self._server.sql(f"SELECT count(*) FROM pg_stat_activity WHERE usename = '{self._name}'")[0][0]

    def take(self, most=LIMIT):
        with suppress(psycopg.OperationalError):
            for _ in range(most):
                self._taken.enter_context(psycopg.connect(self.url))

    def refuse(self, beyond=0):
        self._server.sql(f"ALTER ROLE {self._name} CONNECTION LIMIT {beyond}")

    def free(self):
        self._taken.close()


@pytest.fixture
def role(postgres, monkeypatch):
    monkeypatch.setattr(full_server, "RETRY_SECONDS", 0.02)
    made = Role(postgres)
    configure(DATABASE_URL=made.url)
    keep_host()
    yield made
    made.free()


@pytest.fixture
def connected(role, whose, postgres, monkeypatch):
    """Calls a function while it holds a new connection."""
    if whose == "django":
        postgres.sql(f"GRANT CREATE ON SCHEMA public TO {engine().url.username}", engine().url.database)
        with in_this_process(database_of(role.url)) as shop:
            keep_host()

            def with_the_orm(function):
                django_connection.close()
                with current_host().context():
                    shop.Order.objects.count()
                    function()

            yield with_the_orm
        return
    if whose in ("ours", "sqlalchemy"):
        used = engine() if whose == "ours" else create_engine(engine().url, poolclass=NullPool)
    else:
        used = create_async_engine(as_async(engine().url, whose), poolclass=NullPool).sync_engine
    if whose != "ours":
        prepare_host_engine(used)
        monkeypatch.setattr(current_host(), "engine", create_engine(engine().url))

    def call(function):
        with used.connect():
            function()

    yield (lambda function: asyncio.run(greenlet_spawn(call, function))) if used.dialect.is_async else call


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as executor:
        yield executor


def ask(query="SELECT pg_backend_pid()", pool=None):
    with pool.in_use() if pool else nullcontext(), reading() as db:
        return db.scalar(text(query))


def size_jobs_pool(monkeypatch, **changes):
    monkeypatch.setattr(pools, "_OF_JOBS", replace(pools._OF_JOBS, **changes))


def test_loops_share_two_connections_and_each_has_its_own_limits(role):
    loops = [UpkeepPool(10, plan_once=True), UpkeepPool(3), UpkeepPool(10, plan_once=True), UpkeepPool(30)]
    limits = "SELECT current_setting('statement_timeout') || ' ' || current_setting('enable_seqscan')"
    assert [ask(limits, each) for each in loops * 2] == ["10s off", "3s on", "10s off", "30s on"] * 2
    assert role.count() == 2
    loops.pop().close()
    assert role.count() == 2
    for each in loops:
        each.close()
    wait_for(lambda: role.count() == 0)


def test_claims_keep_their_connection_while_other_loops_come_and_go(role):
    claims, others = UpkeepPool(10, plan_once=True), [UpkeepPool(3), UpkeepPool(30)]
    first = ask(pool=claims)
    assert first not in [ask(pool=each) for each in others * 2]
    assert ask(pool=claims) == first


def test_loops_that_are_stuck_in_transactions_stop_no_other(role, threads):
    stuck, working = UpkeepPool(10), UpkeepPool(3)
    assert ask(pool=stuck) != ask(pool=working)
    role.take()
    with stuck.in_use(), transaction() as db:
        db.connection()
        assert threads.submit(ask, "SELECT 1", working).result() == 1
        with reading() as second:
            second.connection()
            role.free()
            assert threads.submit(ask, "SELECT 1", working).result() == 1
    wait_for(lambda: ask(pool=working) and role.count() == 2)


def test_loop_that_gets_no_connection_gives_up_at_its_deadline(role):
    role.take()
    with pytest.raises(OperationalError, match=r"No connection came free: .*too many connections for role"):
        ask(pool=UpkeepPool(0.1))


def test_jobs_take_turns_and_leave_the_last_connections_to_others(role, threads):
    role.take(15)
    assert len(set(threads.map(ask, ["SELECT pg_backend_pid() FROM pg_sleep(0.02)"] * 40))) <= 3
    assert engine().pool.size() <= 3


def test_job_that_holds_a_connection_may_have_the_servers_last(role, monkeypatch):
    size_jobs_pool(monkeypatch, stalled_after=0.05)
    role.take(LIMIT - 2)
    with transaction() as db:
        assert db.scalar(text("SELECT pg_backend_pid()")) != ask()


def test_worker_gives_back_what_its_jobs_no_longer_need(role, monkeypatch):
    ask()
    SpareConnections().give_back()
    assert engine().pool.size() == 1
    size_jobs_pool(monkeypatch, linger=0)
    SpareConnections().give_back()
    wait_for(lambda: role.count() == 0)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_connection_that_an_interrupted_thread_took_is_forgotten(role):
    engine().pool._do_get()
    engine().pool.shrink()
    assert engine().pool.size() == 1
    engine().pool.shrink()
    assert engine().pool.size() == 0


def test_worker_gives_way_on_a_crowded_server_with_the_apps_connections_too(role, monkeypatch):
    theirs = create_engine(settings().database_url)
    with ExitStack() as stack:
        for each in [engine(), theirs] * 4:
            stack.enter_context(each.connect())
    monkeypatch.setattr(current_host(), "engine", theirs)
    SpareConnections().give_back()
    assert role.count() == 8
    role.take(11)
    SpareConnections().give_back()
    wait_for(lambda: role.count() == 12)
    with theirs.connect() as connection:
        assert connection.scalar(text("SELECT 1")) == 1
    theirs.dispose()


@pytest.mark.parametrize("whose", ["ours", *APPS])
def test_work_waits_for_a_full_server_and_says_so(role, threads, connected):
    role.take()
    connecting = threads.submit(connected, lambda: None)
    assert "too many connections for role" in wait_for(lambda: connections.trouble(0))
    role.free()
    connecting.result()
    assert connections.trouble(0) is None


@pytest.mark.parametrize("whose", APPS)
def test_jobs_that_fill_the_server_with_the_apps_connections_can_still_dispatch(role, connected, parts, monkeypatch):
    size_jobs_pool(monkeypatch, deadline=1)
    spare = SpareConnections()

    def fill_and_dispatch():
        size_jobs_pool(monkeypatch, linger=0)
        spare.give_back(is_busy=True)
        role.refuse()
        quick.dispatch()

    @job("test:fills", tries=1)
    def fills() -> None:
        pools.shared_pool().close()
        connected(fill_and_dispatch)

    run_id, worker = fills.dispatch(), parts()
    worker.execute(*worker.take().values())
    role.refuse(beyond=LIMIT)
    worker.store()
    assert (run(run_id).state, run(run_id).reason) == ("done", None)


@pytest.mark.parametrize("whose", ["ours", "asyncpg"])
def test_thread_of_an_interrupted_job_stops_waiting(role, threads, connected, parts):
    """Or it would write minutes later, beside the retry."""
    handed_on = []

    @job("test:hands-on")
    def hands_on() -> None:
        pools.shared_pool().close()
        role.refuse()
        handed_on.append(threads.submit(copy_context().run, connected, lambda: None))
        wait_for(full_server.waits_for_room)
        threads.submit(worker.monitor.attempts.pop().end, Outcome(Ending.CANCELLED, "By an operator."))
        wait_for(lambda: False, what="it is interrupted")

    hands_on.dispatch()
    worker = parts()
    worker.execute(*worker.take().values())
    try:
        wait_for(lambda: worker.monitor.tick() or handed_on[0].done(), seconds=10)
    finally:
        role.refuse(beyond=LIMIT)
    assert "too many connections" in str(handed_on[0].exception())


def test_role_that_may_not_see_the_sessions_still_gets_connections_and_rescues(role, postgres):
    name = engine().url.database
    postgres.sql(f"REVOKE pg_read_all_data FROM {name}; GRANT SELECT ON ALL TABLES IN SCHEMA public TO {name}", name)
    postgres.sql("REVOKE SELECT ON pg_stat_activity FROM PUBLIC", name)
    with transaction() as db:
        assert db.scalar(text("SELECT pg_backend_pid()")) != ask()
    SpareConnections().give_back()
    assert engine().pool.size() == 2
    with transaction() as db:
        end_transactions(db, of=["lost"])
        assert db.scalar(text("SELECT 1")) == 1


def test_request_waits_only_briefly(role, monkeypatch):
    configure()
    monkeypatch.setattr(pools, "_OF_CALLERS", replace(pools._OF_CALLERS, deadline=0.1))
    role.take()
    with pytest.raises(OperationalError, match="No connection came free"):
        ask()


def test_wait_moves_the_timeout_and_a_long_one_hands_the_run_back(parts):
    seen = []

    @job("test:waits", tries=2, timeout=5)
    def waits() -> None:
        [attempt] = worker.monitor.attempts
        with full_server.Wait() as wait:
            due = attempt.overdue_at
            assert not excuse_waits(wait.since + 1)  # only for its turn
            wait.note("too many clients")
            excuse_waits(wait.since + 7)
            seen.append(attempt.overdue_at - due)
            threading.Thread(target=excuse_waits, args=(wait.since + connections.HAND_BACK_SECONDS + 1,)).start()
            wait_for(lambda: False, what="it is interrupted")

    run_id, worker = waits.dispatch(), parts()
    worker.execute(*worker.take().values())
    worker.store()
    assert math.isclose(seen[0], 7)
    assert (run(run_id).state, run(run_id).failures) == ("queued", 0)
    assert "waited in vain for a database connection: too many clients" in run(run_id).reason


def test_engines_log_says_nothing_of_each_connection(postgres, caplog):
    caplog.set_level("DEBUG", logger="taskflow")
    engine().dispose()  # a pool reads its log's level as it is made
    with engine().connect() as connection:
        connection.invalidate()
    assert [each.getMessage() for each in caplog.records if "pool" in each.name] == []
