"""Jobs that use the app's AsyncSession."""

import asyncio
import gc
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from sqlalchemy import insert, select, text
from sqlalchemy.ext.asyncio import create_async_engine

from taskflow import current_run, job
from taskflow.base.calling import call
from taskflow.database import belonging, transaction
from taskflow.ledger.tables import runs
from tests.support.async_shop import Order, on_asyncpg, on_postgresql, on_sqlite
from tests.support.ledger import attempts, change, one_attempt, run


@pytest.fixture
def attempt(shop):
    """Gives a function one attempt as a job, and returns its run."""

    def of(function):
        one_attempt(run_id := job(f"test:{next(numbers)}")(function).dispatch())
        return run(run_id)

    numbers = iter(range(100))
    return of


def cause(ended):
    return ended.state, attempts(ended.id)[-1].traceback


def test_completing_commits_the_session_with_the_finish(shop, attempt):
    async def given():
        async with shop.Session() as session, current_run().completing(session) as same:
            assert same is session
            session.add(Order())
            await shop.ship.adispatch()
            savepoint = await session.begin_nested()
            await session.execute(insert(Order))
            await savepoint.rollback()
            async with session.begin_nested():
                session.add(Order())
            assert shop.stored() == (0, 1)
        raise KeyError("after the finish")

    async def bare():
        async with current_run().completing() as session:
            session.add(Order())

    async def bare_after_a_write():
        async with shop.Session() as session:
            session.add(Order())
            async with current_run().completing() as found:
                assert found is session

    assert (attempt(given).state, shop.stored()) == ("done", (2, 2))
    assert (attempt(bare).state, shop.stored()) == ("done", (3, 3))
    assert (attempt(bare_after_a_write).state, shop.stored()) == ("done", (4, 4))


def test_completing_keeps_nothing_of_a_block_that_fails_commits_or_has_lost_its_run(shop, attempt):
    async def fails():
        async with current_run().completing() as session:
            await session.execute(insert(Order))
            raise KeyError

    async def commits():
        with suppress(Exception):
            async with current_run().completing() as session:
                session.add(Order())
                await session.commit()

    async def is_taken_away():
        await asyncio.to_thread(change, current_run().id, token=runs.c.token + 1)
        async with current_run().completing() as session:
            session.add(Order())

    async def forgets_async():
        async with shop.Session() as session:
            session.add(Order())
            with current_run().completing():
                pass

    assert attempt(fails).state == "queued"
    state, traceback = cause(attempt(commits))
    assert (state, "commit() was called inside completing()" in traceback) == ("failed", True)
    assert attempt(is_taken_away).state != "done"
    assert "async with completing(session)" in cause(attempt(forgets_async))[1]
    assert shop.stored() == (0, 4)


@on_asyncpg
def test_session_that_completing_has_made_gives_its_connection_back(shop, attempt, monkeypatch):
    made = []

    def time_out(db):
        made.append(db)
        db.connection()
        raise asyncio.CancelledError

    async def is_cancelled_as_it_begins():
        async with current_run().completing():
            pass

    async def reads_afterwards():
        async with current_run().completing() as session:
            made.append(session)
        await session.execute(select(Order))

    assert attempt(reads_afterwards).state == "done"
    monkeypatch.setattr(belonging, "can_join", time_out)
    attempt(is_cancelled_as_it_begins)
    assert (len(made), shop.engine.pool.checkedout()) == (2, 0)


def test_async_with_says_what_it_needs_where_there_is_no_async_session():
    @job("plain")
    async def plain():
        async with current_run().completing():
            pass

    one_attempt(run_id := plain.dispatch())
    assert "needs an AsyncSession" in cause(run(run_id))[1]


def test_job_or_step_that_drops_changes_fails_and_says_so(shop, attempt):
    left = []

    async def closes():
        async with shop.Session() as session:
            session.add(Order())

    async def closes_a_connection():
        async with shop.engine.connect() as connection:
            await connection.execute(insert(Order))

    async def leaves():
        left.append(session := shop.Session())
        await session.execute(insert(Order))

    async def in_a_step():
        await current_run().step("add", closes)

    async def drops():
        shop.Session().add(Order())
        gc.collect()

    async def drops_rows():
        await shop.Session().execute(insert(Order))
        gc.collect()

    for each in (closes, closes_a_connection, leaves, in_a_step, drops, drops_rows):
        state, traceback = cause(attempt(each))
        assert (state, "changes that were not committed" in traceback) == ("failed", True), each
    assert not left[0].in_transaction()


@on_postgresql
def test_write_that_only_the_server_knows_of_counts_too(shop, attempt):
    left = []

    async def leaves():
        left.append(session := shop.Session())
        await session.execute(text("SELECT add_order()"))

    with transaction() as db:
        db.execute(text("CREATE FUNCTION add_order() RETURNS void AS 'INSERT INTO orders VALUES (1, 0)' LANGUAGE sql"))
    assert "changes that were not committed" in cause(attempt(leaves))[1]


def test_to_close_as_an_exception_passes_is_to_roll_back(shop, attempt):
    async def fail_in(opened):
        async with opened as it:
            await it.execute(insert(Order))
            raise KeyError

    async def fail_and_close(session):
        try:
            await session.execute(insert(Order))
            raise KeyError
        finally:
            await session.close()

    async def goes_on():
        for each in (fail_in(shop.Session()), fail_in(shop.engine.connect()), fail_and_close(shop.Session())):
            with suppress(KeyError):
                await each

    assert (attempt(goes_on).state, shop.stored()) == ("done", (0, 1))


def test_cursor_never_gets_ahead_of_the_sessions_writes(shop, attempt):
    async def cannot_join():
        async with shop.Session.begin() as session:
            await session.execute(insert(Order))
            current_run().cursor("rows", 0).move(1)

    async def moves():
        cursor = current_run().cursor("rows", 0)
        async with shop.Session() as session:
            for end in (session.rollback, session.commit):
                await session.execute(insert(Order))
                await session.run_sync(lambda _: cursor.move(cursor.value + 1))
                await end()
        assert cursor.value == 1

    assert (attempt(moves).state, shop.stored()) == ("done", (1, 1))
    assert "session.run_sync" in cause(attempt(cannot_join))[1]


@on_sqlite
def test_objects_can_still_be_read_after_a_step(shop, attempt):
    async def reads():
        async with shop.Session() as session:
            session.add(Order(id=7))
            await session.commit()
            order = await session.scalar(select(Order))
            await current_run().step("pause", asyncio.sleep, 0)
            assert order.id == 7

    assert attempt(reads).state == "done"


@on_asyncpg
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # of the connections whose loop was closed under them
def test_engine_serves_the_loops_of_its_import_the_apps_and_the_jobs(url, make_host, caplog):
    theirs = create_async_engine(url, pool_pre_ping=True)

    @job("add")
    async def add():
        async with theirs.begin() as connection:
            await connection.execute(insert(Order))

    async def serve():
        await add()
        await asyncio.to_thread(one_attempt, run_id := await add.adispatch())
        await add()
        await theirs.dispose()
        return run_id

    asyncio.run(add())
    make_host(theirs)
    asyncio.run(add())
    assert run(asyncio.run(serve())).state == "done"
    assert [each.message for each in caplog.records if each.name.startswith("sqlalchemy")] == []


@pytest.mark.processes
def test_forked_child_leaves_the_connections_of_its_parent_alone(shop):
    async def add():
        async with shop.Session.begin() as session:
            session.add(Order())

    def in_the_child():
        call(add)
        gc.collect()

    async def main():
        await add()
        (child := multiprocessing.get_context("fork").Process(target=in_the_child)).start()
        child.join(20)
        child.kill()
        await add()

    shop.run(main)
    assert shop.stored() == (3, 0)


@on_sqlite
def test_jobs_take_turns_at_the_write_lock_without_blocking_their_loop(shop):
    inside, is_next = threading.Event(), asyncio.Event()

    @job("first")
    async def first():
        async with current_run().completing() as session:
            session.add(Order())
            inside.set()
            await is_next.wait()

    @job("second")
    async def second():
        started.set()
        await asyncio.to_thread(inside.wait, 10)
        is_next.set()
        async with current_run().completing() as session:
            session.add(Order())

    started, ids = threading.Event(), [second.dispatch(), first.dispatch()]
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(one_attempt, ids[0])
        started.wait(10)
        one_attempt(ids[1])
        waiting.result()
    assert ([run(each).state for each in ids], shop.stored()) == (["done", "done"], (2, 2))
