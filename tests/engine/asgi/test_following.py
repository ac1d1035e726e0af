"""The engine's own connections are made as the app's async engine makes its own."""

import asyncio
import os
import ssl
import tempfile

import asyncpg
import pytest
import trustme
from sqlalchemy import insert, text
from sqlalchemy.exc import OperationalError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from taskflow import BadInput, job
from taskflow.base.calling import call
from taskflow.database import engine, reading
from taskflow.database.naming import connection_name
from taskflow.hosting.current import keep_host
from taskflow.migrations import migrate
from tests.support.async_shop import Base, Order, on_asyncpg, on_postgresql
from tests.support.ledger import count_runs
from tests.support.roles import TOKEN, Tenancy, give_tokens, take_on
from tests.support.waiting import wait_for


def dispatch_in_a_session(theirs, times=1):
    ship = job("ship")(lambda: None)

    async def main():
        for _ in range(times):
            async with AsyncSession(theirs) as session, session.begin():
                await ship.using(db=session).adispatch()
        await theirs.dispose()

    asyncio.run(main())


def ask(statement):
    with reading() as db:
        return tuple(db.execute(text(statement)).one())


@on_postgresql
def test_tokens_and_what_listeners_set(driver, postgres, make_host):
    tenancy = Tenancy(postgres)
    theirs = create_async_engine(tenancy.url.replace("+psycopg", f"+{driver}"))
    give_tokens(theirs.sync_engine)
    take_on(theirs.sync_engine, tenancy.owner, "shop")
    make_host(theirs)
    migrate()
    tenancy.new_token()
    engine().dispose()
    dispatch_in_a_session(theirs)
    assert ask("SELECT current_user, count(*) FROM shop.taskflow_runs") == (tenancy.owner, 1)


@pytest.mark.processes
def test_asyncpgs_own_arguments(postgres, make_host):
    async def password():
        await asyncio.sleep(0)
        return TOKEN.read_text()

    tenancy = Tenancy(postgres)
    at_startup = {"role": tenancy.owner, "search_path": "blog, shop", "application_name": "the shop"}
    arguments = {"password": password, "server_settings": at_startup, "command_timeout": 5, "ssl": False}
    make_host(theirs := create_async_engine(tenancy.url.replace("+psycopg", "+asyncpg"), connect_args=arguments))
    migrate()
    dispatch_in_a_session(theirs)
    assert ask("SELECT current_setting('search_path'), count(*) FROM blog.taskflow_runs") == ("blog, shop", 1)

    async def name():
        async with theirs.connect() as connection:
            return await connection.scalar(text("SHOW application_name"))

    keep_host()  # as a worker does, whose transactions are found by their name if it freezes
    assert call(name) == f"{connection_name()} the shop"


@on_asyncpg
def test_tls_is_as_strict_as_the_apps(url, postgres, make_host, monkeypatch, tmp_path):
    def is_encrypted(given, host="127.0.0.1"):
        make_host(create_async_engine(url.set(host=host), connect_args={"ssl": given}))
        return ask("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()") == (True,)

    def trusting(authority):
        return ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())

    def use_tls(value):
        postgres.sql(f"ALTER SYSTEM SET ssl = {value}")
        postgres.sql("SELECT pg_reload_conf()")
        wait_for(lambda: postgres.sql("SHOW ssl") == [(value,)])

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    authority = trustme.CA()
    for given in ("require", trusting(authority)):
        with pytest.raises(OperationalError, match="does not support SSL"):
            is_encrypted(given)
    both = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes()
    for name in ("server.crt", "server.key"):
        (path := postgres.folder / "data" / name).write_bytes(both)
        path.chmod(0o600)
        os.chown(path, postgres.folder.stat().st_uid, -1)
    use_tls("on")
    try:
        assert is_encrypted(trusting(authority))
        with pytest.raises(OperationalError, match="certificate verify failed"):
            is_encrypted(trusting(trustme.CA()))
        with pytest.raises(OperationalError, match="does not match host name"):
            is_encrypted(trusting(authority), "localhost")
        with pytest.raises(BadInput, match=r"which certificates it trusts.*Set TASKFLOW_DATABASE_URL"):
            is_encrypted(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    finally:
        use_tls("off")


@on_asyncpg
def test_engine_that_makes_its_own_connections_needs_the_setting(url, make_host, monkeypatch):
    plain = url.set(drivername="postgresql").render_as_string()
    theirs = create_async_engine("postgresql+asyncpg://", async_creator=lambda: asyncpg.connect(plain))
    make_host(theirs)
    with pytest.raises(BadInput, match=r"makes its own connections\. Set TASKFLOW_DATABASE_URL"):
        count_runs()
    monkeypatch.setenv("TASKFLOW_DATABASE_URL", plain)
    make_host(theirs)
    dispatch_in_a_session(theirs)
    assert asyncio.run(job("alone")(lambda: None).adispatch()) == 2


@pytest.mark.parametrize("driver", [pytest.param("psycopg", marks=pytest.mark.processes)], indirect=True)
def test_no_statement_is_prepared_behind_pgbouncer(url, pgbouncer, make_host):
    make_host(theirs := create_async_engine(url.set(port=pgbouncer.port)))

    async def open_two_server_sessions():
        async with theirs.connect() as first, theirs.connect() as second:
            return {await each.scalar(text("SELECT pg_backend_pid()")) for each in (first, second)}

    async def main():
        assert len(await open_two_server_sessions()) == 2
        await theirs.dispose()

    asyncio.run(main())
    dispatch_in_a_session(theirs, times=12)
    assert count_runs() == 12


def test_database_in_memory_keeps_what_it_had(make_host):
    theirs = create_async_engine("sqlite+aiosqlite://")

    async def create():
        async with theirs.begin() as connection:
            await connection.run_sync(Base.metadata.create_all)
            await connection.execute(insert(Order))

    asyncio.run(create())
    make_host(theirs)
    dispatch_in_a_session(theirs)
    assert ask("SELECT count(*) FROM orders, taskflow_runs") == (1,)
