"""Dispatches and signals from async code, on each async driver."""

import asyncio
import logging
import threading
from contextvars import Context
from datetime import timedelta

import pytest
from redis import Redis
from sqlalchemy import Engine, event, insert, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, create_async_engine

from taskflow import BadInput, Refused, asend_signal, clock, current_run, job, result_of, send_signal
from taskflow.database import transaction
from taskflow.ledger.messages.publisher import flush_publisher
from taskflow.schedule.pausing import pause
from tests.support.async_shop import Order, on_asyncpg, on_postgresql, on_sqlite
from tests.support.ledger import all_runs, count_runs, one_attempt, run
from tests.support.waiting import wait_for


def test_dispatch_commits_or_rolls_back_with_the_sessions_writes(shop, caplog):
    async def main():
        async with shop.Session() as session:
            session.add(order := Order())
            await shop.ship.adispatch()
            assert order in session.new, "it was not flushed"
            await session.rollback()
            assert shop.stored() == (0, 0)

            await session.execute(insert(Order))
            await shop.ship.adispatch()
            savepoint = await session.begin_nested()
            await shop.ship.adispatch()
            await savepoint.rollback()
            assert shop.stored() == (0, 0)
            await session.commit()
            assert shop.stored() == (1, 1)

            await session.execute(select(Order))
            await shop.ship.adispatch()
            assert shop.stored() == (1, 2), "after only reads, it commits at once"

            await shop.ship.using(db=session).adispatch()
        assert shop.stored() == (1, 2)

    with caplog.at_level(logging.WARNING):
        shop.run(main)
    assert [each.message for each in caplog.records] == [
        "A dispatch of ship was dropped, because the app's session was never committed. "
        "Commit it, or give at_once=True."
    ]


def test_every_option_works_on_the_apps_driver(shop):
    shop.ship.on_failure(lambda error: None)
    scoped = async_scoped_session(shop.Session, asyncio.current_task)
    soon = clock.now() + timedelta(hours=1)

    async def main():
        def using(**options):
            return shop.ship.using(db=scoped, **options)

        unique = [await using(unique="a", tags=["red"], at=soon).adispatch(each) for each in (1, 2)]
        late = [await using(debounce="b", delay=60, max_wait=90, expires=5).adispatch(each) for each in (3, 4)]
        many = await using(priority=2).adispatch_many({"order_id": each} for each in range(30))
        await scoped.commit()
        return unique, late, many

    unique, late, many = shop.run(main)
    assert (len(set(unique)), len(set(late)), len(set(many)), count_runs()) == (1, 1, 30, 32)
    assert [(each.id, each.run_at) for each in all_runs(tag="red")] == [(unique[0], soon)]
    assert abs(run(late[0]).run_at - clock.now() - timedelta(seconds=60)) < timedelta(seconds=30)


def test_signal_joins_the_session(shop):
    @job("waits")
    def waits() -> str:
        return current_run().wait_for("paid", timeout=600)

    one_attempt(run_id := waits.dispatch())

    async def main():
        async with shop.Session() as session:
            session.add(Order())
            assert await asend_signal(run_id, "paid", "lost")
            await session.rollback()
            assert run(run_id).state == "suspended"
            assert await asend_signal(run_id, "paid", "kept", db=session)
            await session.commit()
        assert not await asend_signal(run_id, "paid", "late")

    shop.run(main)
    one_attempt(run_id)
    assert result_of(run_id) == "kept"


def test_tasks_of_one_request_take_turns_on_its_session(shop):
    async def main():
        async with shop.Session() as session:
            session.add(Order())
            ids = await asyncio.gather(*(shop.ship.using(tags=["a"]).adispatch(each) for each in range(10)))
            assert (len(set(ids)), shop.stored()) == (10, (0, 0))
            await session.commit()
            assert shop.stored() == (1, 10)

            for turns in range(6):  # by when it has not begun, or is somewhere among its statements
                await shop.engine.dispose()  # so that it has to connect
                session.add(Order())
                unawaited = asyncio.gather(*(shop.ship.using(tags=["a"]).adispatch() for _ in range(2)))
                for _ in range(turns):
                    await asyncio.sleep(0)
                if turns % 2:
                    await session.flush()
                await session.commit()
                await unawaited
        assert shop.stored() == (7, 22)

    shop.run(main)


def test_request_never_joins_the_session_of_another(shop):
    written, dispatched = asyncio.Event(), asyncio.Event()

    async def writer():
        async with shop.Session() as session:
            session.add(Order())
            written.set()
            await dispatched.wait()

    async def other():
        await written.wait()
        await shop.ship.adispatch()
        dispatched.set()

    async def main():
        async with shop.Session() as session:  # as a lifespan would, whose context both inherit
            await session.execute(select(Order))
        await asyncio.gather(writer(), other())

    shop.run(main)
    assert shop.stored() == (0, 1)


def test_session_that_another_task_has_begun_is_joined_once_it_is_used(shop):
    async def main():
        async with shop.Session.begin() as session:
            session.add(Order(id=1))
        for change in (lambda order: setattr(order, "shipped", 1), lambda _: session.add(Order())):
            async with shop.Session() as session:
                change(await asyncio.create_task(session.get(Order, 1)))
                await shop.ship.adispatch()

    shop.run(main)
    assert shop.stored() == (1, 0)


def test_session_is_joined_after_a_task_of_its_maker_has_written_to_it(shop):
    async def main():
        async with shop.Session() as session:
            await asyncio.gather(session.execute(insert(Order)))
            await asyncio.gather(shop.ship.adispatch(), shop.ship.adispatch())
            await shop.ship.adispatch()
            await session.rollback()

    shop.run(main)
    assert shop.stored() == (0, 0)


@on_sqlite
def test_session_that_was_made_for_a_running_task_is_not_joined(shop):
    async def hold(session):
        async with session:
            session.add(Order())
            await dispatched.wait()

    async def main():
        holding = asyncio.create_task(hold(shop.Session()))
        await asyncio.sleep(0)
        await shop.ship.adispatch()
        dispatched.set()
        await holding

    dispatched = asyncio.Event()
    shop.run(main)
    assert shop.stored() == (0, 1)


def test_sync_calls_beside_the_sessions_writes_are_told_to_await(shop):
    async def main():
        async with shop.Session() as session:
            await session.execute(select(Order))
            run_id = shop.ship.dispatch()
            with pytest.raises(Refused, match="Await `adispatch`"):
                shop.ship.using(db=session).dispatch()
            await session.execute(insert(Order))
            for call in (shop.ship.dispatch, lambda: send_signal(run_id, "paid"), pause):
                with pytest.raises(Refused, match="Await `adispatch`"):
                    call()
                with pytest.raises(Refused, match="Await `adispatch`"):
                    await asyncio.to_thread(call)
            await session.run_sync(lambda _: shop.ship.dispatch())
            assert shop.stored() == (0, 1)
            await session.commit()
        async with shop.engine.begin() as connection:
            await connection.execute(insert(Order))
            with pytest.raises(Refused, match="only a Session tells of its commit"):
                await shop.ship.adispatch()

    shop.run(main)
    assert shop.stored() == (2, 2)


@on_postgresql
def test_writes_that_only_the_server_knows_of_and_those_that_are_doomed(shop):
    async def main():
        async with shop.Session() as session:
            await session.execute(text("WITH new AS (INSERT INTO orders VALUES (1, 0) RETURNING id) SELECT 1"))
            await shop.ship.adispatch()
            with pytest.raises(Refused, match="Await `adispatch`"):
                shop.ship.dispatch()
            await shop.ship.using(at_once=True).adispatch()
            assert shop.stored() == (0, 1)
            with pytest.raises(DBAPIError):
                await session.execute(text("SELECT 1 / 0"))
            with pytest.raises(Refused, match="can no longer commit"):
                await shop.ship.adispatch()
        async with shop.Session(bind=shop.engine.execution_options(isolation_level="AUTOCOMMIT")) as session:
            with pytest.raises(BadInput, match="AUTOCOMMIT"):
                await shop.ship.using(db=session).adispatch()

    shop.run(main)


@on_sqlite
def test_nothing_waits_for_a_write_lock_that_it_keeps_from_being_freed(shop):
    async def main():
        async with shop.Session() as session:
            await session.execute(insert(Order))
            with pytest.raises(Refused, match="one write lock"):
                await shop.ship.using(at_once=True).adispatch()
            with pytest.raises(Refused, match="one write lock"):
                Context().run(shop.ship.dispatch)  # as another request would, on the same loop
            waiting = asyncio.create_task(shop.ship.adispatch(), context=Context())
            await session.commit()
            await waiting

    shop.run(main)
    assert shop.stored() == (1, 1)


def test_engines_own_connections_and_the_sync_driver_keep_off_the_loop(url, make_host, monkeypatch):
    monkeypatch.setenv("TASKFLOW_QUEUE_CONNECTION", "sync")
    make_host(theirs := create_async_engine(url))
    threads, served = set(), threading.Event()

    def note(connection, *_):
        if not connection.dialect.is_async:
            threads.add(threading.current_thread())

    @job("needs:the_loop")
    def needs_the_loop() -> bool:
        loops[0].call_soon_threadsafe(served.set)
        return served.wait(10)

    async def main():
        loops.append(asyncio.get_running_loop())
        async with AsyncSession(theirs) as session:
            run_id = await needs_the_loop.using(db=session).adispatch()
            await session.commit()
        served.clear()
        try:
            return run_id, await needs_the_loop.adispatch()
        finally:
            await theirs.dispose()

    loops = []
    event.listen(Engine, "begin", note)
    try:
        ids = asyncio.run(main())
    finally:
        event.remove(Engine, "begin", note)
    assert threads
    assert threading.current_thread() not in threads
    assert [result_of(each) for each in ids] == [True, True]


def test_cancelled_dispatch_leaves_no_thread_on_the_callers_sync_session(database):
    ship, began, may_go_on = job("ship")(lambda: None), threading.Event(), threading.Event()

    async def main():
        with transaction() as db:
            event.listen(db.connection(), "before_cursor_execute", lambda *_: (began.set(), may_go_on.wait(10)))
            dispatching = asyncio.create_task(ship.adispatch())
            await asyncio.to_thread(began.wait, 10)
            dispatching.cancel()
            for _ in range(10):
                await asyncio.sleep(0)
            assert not dispatching.done()
            may_go_on.set()
            with pytest.raises(asyncio.CancelledError):
                await dispatching
            await asyncio.gather(ship.adispatch(), ship.adispatch())
            raise KeyError

    with pytest.raises(KeyError):
        asyncio.run(main())
    assert count_runs() == 0


@on_asyncpg
def test_run_is_published_once_the_session_has_committed(redis, as_outside_pytest, url, make_host, monkeypatch):
    monkeypatch.setenv("TASKFLOW_REDIS_URL", redis.url)
    make_host(theirs := create_async_engine(url))
    ship, client = job("ship")(lambda: None), Redis.from_url(redis.url)

    async def main():
        async with AsyncSession(theirs) as session:
            await ship.using(db=session).adispatch()
            flush_publisher()
            assert client.keys() == []
            await session.commit()
        await theirs.dispose()

    with client:
        asyncio.run(main())
        [key] = wait_for(client.keys)
        assert client.zcard(key) == 1
