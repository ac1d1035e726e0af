"""Waiting for results, in threads and on event loops."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from sqlalchemy import Engine, delete, event, make_url, update
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from taskflow import RunFailed, aresult_of, current_run, job, result_of
from taskflow.asgi import TaskFlow
from taskflow.base.errors import NotFound
from taskflow.database import transaction
from taskflow.database.pools import shared_pool
from taskflow.database.schema import db_now
from taskflow.hosting import settings
from taskflow.hosting.keys import generate_key
from taskflow.ledger.tables import runs
from taskflow.operations import result_polling, results
from taskflow.operations.result_polling import poller
from taskflow.worker.inline import run_in_caller
from tests.support.site import configure
from tests.support.waiting import wait_for


@pytest.fixture
def day():
    @job("day", tries=1)
    def day(number: int) -> date:
        return date(2027, 1, number)

    return day


@pytest.fixture
def looks():
    """The connection and the number of runs, for each statement that asks whether runs have ended."""
    seen = []

    def note(connection, _statement, _many, parameters, _options):
        if "ids" in parameters and threading.current_thread().name == result_polling.THREAD:
            seen.append((connection.connection.dbapi_connection, len(parameters["ids"])))

    event.listen(Engine, "before_execute", note)
    yield seen
    event.remove(Engine, "before_execute", note)


def wait_async(run_id, **options):
    return asyncio.run(aresult_of(run_id, **options))


def finish_all():
    with transaction() as db:
        db.execute(update(runs).values(state="done", finished_at=db_now()))


def pollers():
    return [each for each in threading.enumerate() if each.name == result_polling.THREAD]


def test_aresult_of_gives_what_result_of_gives(database, day):
    good, bad, waiting = day.dispatch(2), day.dispatch(32), day.dispatch(3)
    run_in_caller(good, bad)

    assert (wait_async(good, timeout=0), wait_async(good, typed=False)) == (date(2027, 1, 2), "2027-01-02")
    with pytest.raises(RunFailed, match="ValueError: day"):
        wait_async(bad)
    with pytest.raises(TimeoutError, match=r"still queued after 0.05 s.*no worker serves"):
        wait_async(waiting, timeout=0.05)
    for missing in (waiting + 1, 0, 10**30):
        with pytest.raises(NotFound):
            wait_async(missing)
    with pytest.raises(TypeError, match="not a str"):
        wait_async(str(good))
    with pytest.raises(RuntimeError, match=r"aresult_of\(\) cannot wait inside a transaction"), transaction():
        wait_async(day.dispatch(4))


def test_thousand_waiters_on_two_loops_share_one_connection_and_one_statement(postgres, day, looks):
    ids = day.using().dispatch_many([{"number": 1}] * 1000)
    shared_pool().close()
    opened = []

    async def wait(some):
        return await asyncio.gather(*(aresult_of(each, timeout=60) for each in some))

    def count(connection):
        opened.append(connection.connection.dbapi_connection)

    event.listen(Engine, "engine_connect", count)
    with ThreadPoolExecutor() as threads:
        try:
            loops = [threads.submit(asyncio.run, wait(half)) for half in (ids[:500], ids[500:])]
            wait_for(lambda: any(number == 1000 for _, number in looks))
            name = settings().database_url.rpartition("/")[2]
            wait_for(lambda: postgres.sql(f"SELECT count(*) FROM pg_stat_activity WHERE datname = '{name}'") == [(1,)])
            assert len(set(opened)) == 1
        finally:
            event.remove(Engine, "engine_connect", count)
            finish_all()
        assert [each.result() for each in loops] == [[None] * 500] * 2


@pytest.mark.usefixtures("as_outside_pytest")
def test_run_that_an_async_session_has_not_committed_is_refused(database, day, looks, monkeypatch):
    driver = {"sqlite": "sqlite+aiosqlite", "postgres": "postgresql+asyncpg"}[database]
    engine = create_async_engine(make_url(settings().database_url).set(drivername=driver))
    monkeypatch.setenv("TASKFLOW_KEY", generate_key())
    TaskFlow(engine)

    async def request():
        try:
            async with AsyncSession(engine) as session:
                run_id = await day.using(db=session).adispatch(5)
                with pytest.raises(RuntimeError, match="Commit it first"):
                    await aresult_of(run_id)
                await session.commit()
                await asyncio.to_thread(run_in_caller, run_id)
                return await aresult_of(run_id)
        finally:
            await engine.dispose()

    assert (asyncio.run(request()), len(looks)) == (date(2027, 1, 5), 2)


def test_cancelled_waiter_is_forgotten_and_the_idle_thread_ends(day, looks, monkeypatch):
    monkeypatch.setattr(result_polling, "IDLE_SECONDS", 0)
    run_id = day.dispatch(1)

    async def give_up():
        waiting = asyncio.create_task(aresult_of(run_id, timeout=600))
        await asyncio.to_thread(wait_for, lambda: looks)
        waiting.cancel()
        await asyncio.wait([waiting])

    asyncio.run(give_up())
    wait_for(lambda: not pollers())
    run_in_caller(run_id)
    assert wait_async(run_id) == date(2027, 1, 1)


def test_run_that_is_deleted_meanwhile_is_not_found(day, looks):
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(wait_async, day.dispatch(1))
        wait_for(lambda: looks)
        with transaction() as db:
            db.execute(delete(runs))
        assert isinstance(waiting.exception(), NotFound)


@pytest.mark.parametrize("wait", [result_of, wait_async])
def test_wait_outlasts_a_cut_and_keeps_its_timeout_in_a_silence(proxy, day, looks, monkeypatch, wait):
    configure(DATABASE_URL=proxy.url(settings().database_url))
    run_id = day.dispatch(1)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(wait, run_id)
        wait_for(lambda: looks)
        proxy.cut()
        wait_for(lambda: len({connection for connection, _ in looks}) > 1)
        finish_all()
        assert waiting.result() is None

    monkeypatch.setattr(results, "GRACE_SECONDS", 0.1)
    proxy.silence_at(b"BEGIN")
    with pytest.raises(TimeoutError, match=f"whether run {run_id} has ended: the database does not answer"):
        wait(run_id, timeout=0.1)


def test_waiter_outlasts_a_change_of_host(day, looks):
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(wait_async, run_id := day.dispatch(1))
        wait_for(lambda: looks)
        before = poller()
        configure()
        run_in_caller(run_id)
        assert (waiting.result(), poller() is before) == (date(2027, 1, 1), False)


@pytest.mark.processes
def test_forked_child_has_a_poller_of_its_own(database, day):
    run_in_caller(run_id := day.dispatch(1))
    assert result_of(run_id) == date(2027, 1, 1)

    if not (child := os.fork()):
        try:
            os._exit(wait_async(run_id, timeout=5).day + 6)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert result_of(run_id) == date(2027, 1, 1)


def test_under_the_sync_driver_the_wait_wakes_a_sleeping_workflow():
    configure(QUEUE_CONNECTION="sync")

    @job("nap")
    def nap() -> str:
        current_run().sleep("a little", 0.2)
        return "awake"

    assert wait_async(nap.dispatch()) == "awake"
