"""Connecting as the app does: with its tokens, in its schema, and in its role."""

import logging
import time
from contextlib import ExitStack
from types import SimpleNamespace

import fakeredis
import psycopg
import psycopg2
import pytest
import redis
import sqlalchemy
from flask import Flask, current_app
from sqlalchemy import Engine, create_engine, event, make_url, text
from sqlalchemy.exc import OperationalError

from taskflow import Refused, clock, job
from taskflow.database import connecting, engine, lock, naming, reading, transaction, try_lock
from taskflow.database.errors import affects_every_row
from taskflow.database.naming import connection_name
from taskflow.database.pools import Pool, shared_pool
from taskflow.flask import TaskFlow
from taskflow.hosting.keys import generate_key
from taskflow.ledger.leases import WORKER, Lease
from taskflow.ledger.messages.redis_queues import Message, redis_queues
from taskflow.migrations import migrate
from taskflow.worker.keeper.logins import Logins
from taskflow.worker.keeper.orders import keepers_orders
from taskflow.worker.rescue import rescue
from tests.support.keepers import keepers_connection
from tests.support.roles import TOKEN, Tenancy, give_tokens, take_on
from tests.support.waiting import wait_for

KEY = generate_key()
WHO = "SELECT current_user::text, current_schema()::text, current_setting('application_name')"


@pytest.fixture
def tenancy(postgres_server, as_outside_pytest):
    return Tenancy(postgres_server)


def serve(theirs, **config):
    app = Flask("shop")
    app.config.update(TASKFLOW_KEY=KEY, **config)
    TaskFlow(app, theirs).serve(app)
    return app


def ways_to_connect(tenancy):
    """Each serves an app that connects in another way, and holds until the next is asked for."""
    where = {"host": "127.0.0.1", "port": tenancy.server.port, "user": tenancy.login, "dbname": tenancy.database}

    serve(theirs := create_engine(tenancy.url, connect_args={"prepare_threshold": 0}))
    give_tokens(theirs)
    take_on(theirs, tenancy.owner, "shop")
    yield "listeners that come after TaskFlow"

    for driver in (psycopg, psycopg2):
        theirs = create_engine(
            f"postgresql+{driver.__name__}://",
            creator=lambda driver=driver: driver.connect(**where, password=TOKEN.read_text()),
        )
        take_on(theirs, tenancy.owner, "shop")
        serve(theirs)
        yield f"a creator for {driver.__name__}"

    app = serve(theirs := create_engine("postgresql+psycopg://"), WHERE=where)
    take_on(theirs, tenancy.owner, "shop")
    connect = lambda *_: psycopg.connect(**current_app.config["WHERE"], password=TOKEN.read_text())  # noqa: E731
    event.listen(theirs, "do_connect", connect)
    yield f"a listener that reads the config of {app.name}, and returns a connection"

    options = {"options": f"-c role={tenancy.owner} -c search_path=shop"}
    serve(create_engine(make_url(tenancy.url).set(drivername="postgresql+psycopg2"), connect_args=options))
    with ExitStack() as stack:
        stack.callback(event.remove, Engine, "do_connect", give_tokens(Engine))
        yield "options, and a listener on the class"

    tenancy.sql(f"ALTER ROLE {tenancy.login} SET role = {tenancy.owner}")
    tenancy.sql(f"ALTER ROLE {tenancy.login} SET search_path = shop")
    serve(theirs := create_engine(tenancy.url))
    give_tokens(theirs)
    yield "the login's defaults"


def test_every_connection_has_a_new_token_and_the_apps_role_and_schema(tenancy, caplog):
    caplog.set_level(logging.DEBUG, "sqlalchemy.pool")
    for way in ways_to_connect(tenancy):
        migrate()
        lease, upkeep, keeper = Lease(WORKER), Pool(deadline=5), keepers_connection()
        lease.renew()
        tenancy.new_token()
        engine().dispose()
        for pool in (upkeep.in_use(), ExitStack()):
            with pool, reading() as db:
                assert db.execute(text(WHO)).one() == (tenancy.owner, "shop", connection_name()), way
        assert keeper.execute(*keepers_orders(lease, may_kill=False)["renew"]) == [(False,)], way

        tenancy.sql("UPDATE shop.taskflow_leases SET connection_name = 'frozen', expires_at = now() - interval '1 s'")
        with engine().connect() as frozen:
            frozen.execute(text("SET application_name = frozen"))
            with upkeep.in_use():
                rescue()
            with pytest.raises(OperationalError):
                frozen.execute(text("SELECT pg_sleep(5)"))
        upkeep.close()
    assert not any(token in caplog.text for token in tenancy.tokens)


def test_apps_rare_query_is_not_prepared_and_so_outlives_a_change_of_its_table(postgres):
    def columns():
        with transaction() as db:
            return list(db.execute(text("SELECT * FROM shelf")).keys())

    postgres.sql("CREATE TABLE shelf (a int)", engine().url.database)
    assert [columns() for _ in range(3)] == [["a"]] * 3
    postgres.sql("ALTER TABLE shelf ADD b int", engine().url.database)
    assert columns() == ["a", "b"]


def test_listener_for_all_pools_gets_no_connection_that_a_dispatch_has_left_in_autocommit(postgres):
    def note(dbapi_connection, *_):
        seen.append(dbapi_connection.autocommit)

    seen = []
    job("ship")(lambda: None).dispatch()
    event.listen(sqlalchemy.Pool, "checkout", note)
    try:
        with transaction() as db:
            db.execute(text("SELECT 1"))
    finally:
        event.remove(sqlalchemy.Pool, "checkout", note)
    assert seen == [False]


def test_token_that_cannot_be_had_is_an_outage(tenancy):
    serve(tenancy.engine())
    TOKEN.unlink()
    with pytest.raises(OperationalError, match=r"could not connect\. FileNotFoundError") as failure:
        engine().connect()
    assert affects_every_row(failure.value)


def test_apps_in_two_schemas_share_no_lock_and_no_queue_even_with_one_key(tenancy, monkeypatch):
    server = fakeredis.FakeServer()
    monkeypatch.setattr(redis.Redis, "from_url", lambda *_, **__: fakeredis.FakeRedis(server=server))
    shop = serve(tenancy.engine("shop"))
    migrate()
    redis_queues().publish([Message(7, "default", clock.now())])
    with engine().connect() as holder, holder.begin():
        with transaction(holder) as db:
            lock(db, "gate")
            lock(db, "migrate")
        serve(tenancy.engine("blog"))
        with transaction() as db:
            assert (try_lock(db, "gate"), try_lock(db, "migrate")) == (True, True)
        migrate()
        assert redis_queues().size("default") == 0
        with shop.app_context(), pytest.raises(Refused, match="one database in a process"):
            job("work")(lambda: None).dispatch()

        serve(tenancy.engine("public, shop"))
        with transaction() as db:
            assert not try_lock(db, "gate")
        assert redis_queues().size("default") == 1


def test_keeper_is_told_new_tokens_unasked_since_a_job_may_take_the_gil(tenancy):
    serve(tenancy.engine())
    told = []
    keeper = SimpleNamespace(
        tell=lambda login: told.append(login["options"]["password"]),
        wait_until_login_is_wanted=time.sleep,
        want_login=lambda: None,
    )
    logins = Logins(keeper, shared_pool(), lease_seconds=0.005)
    logins.start()
    assert told[0] == tenancy.tokens[0]
    tenancy.new_token()
    wait_for(lambda: told[-1] == tenancy.tokens[1])
    logins.stop()


def test_apps_listener_that_meets_silence_is_cut_short(tenancy, monkeypatch):
    monkeypatch.setattr(connecting, "LISTENER_SECONDS", 0.1)
    serve(theirs := tenancy.engine())
    event.listen(theirs, "connect", lambda connection, _: connection.execute("SELECT pg_sleep(600)"))
    with pytest.raises(OperationalError):
        engine().connect()
    tenancy.cut_connections()


def test_child_of_a_worker_is_known_by_its_parents_name(monkeypatch):
    monkeypatch.setattr(naming, "_name", parent := connection_name())
    monkeypatch.setattr(naming, "_hands_down", True)
    naming._after_fork()
    assert connection_name() != parent
    assert naming.is_of(connection_name(), parent)
    assert not naming.is_of(f"{parent}0", parent)
