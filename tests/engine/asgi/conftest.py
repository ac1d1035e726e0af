import asyncio
from types import SimpleNamespace

import pytest
from sqlalchemy import func, select
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from taskflow import job
from taskflow.asgi import TaskFlow
from taskflow.database import engine, reading
from taskflow.hosting.keys import generate_key
from tests.support.async_shop import ON_POSTGRESQL, Base, Order, as_async
from tests.support.ledger import count_runs


@pytest.fixture(params=["aiosqlite", *ON_POSTGRESQL])
def driver(request):
    if request.param != "aiosqlite":
        request.getfixturevalue("postgres")
    return request.param


@pytest.fixture
def url(driver):
    """Of the test's database, which has the ledger and the shop's table."""
    Base.metadata.create_all(engine())
    return as_async(engine().url, driver)


@pytest.fixture
def make_host(monkeypatch):
    monkeypatch.setenv("TASKFLOW_KEY", generate_key())
    made = []

    def make(theirs, **options):
        made.append(theirs)
        return TaskFlow(theirs, **options)

    yield make
    for each in made:
        asyncio.run(each.dispose()) if hasattr(each, "sync_engine") else each.dispose()


@pytest.fixture
def shop(url, make_host):
    theirs = create_async_engine(url)

    @job("ship")
    def ship(order_id: int = 0) -> None: ...

    def run(main):
        async def disposing():
            try:
                return await asyncio.wait_for(main(), 30)
            finally:
                await theirs.dispose()

        return asyncio.run(disposing())

    def stored():
        with reading() as db:
            return db.scalar(select(func.count()).select_from(Order)), count_runs()

    sessions = async_sessionmaker(theirs, expire_on_commit=False)
    return SimpleNamespace(host=make_host(theirs), engine=theirs, Session=sessions, ship=ship, run=run, stored=stored)
