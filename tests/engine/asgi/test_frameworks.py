"""The host under each framework, by the lines of its guide."""

import asyncio
import re
import socket
from contextlib import asynccontextmanager
from typing import Annotated

import httpx
import pytest
import uvicorn
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from fastapi import Depends, FastAPI
from litestar import post
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session
from starlette.responses import JSONResponse
from starlette.routing import Route

from taskflow import BadInput, Refused, job
from taskflow.base.tasks import call_on_the_loop
from taskflow.database import engine
from taskflow.migrations import migrate
from taskflow.worker.lifespan import Lifespan
from tests.support.async_shop import Base, Order, on_sqlite
from tests.support.ledger import count_runs
from tests.support.site import ROOT
from tests.support.waiting import wait_for

LINES = dict(
    re.findall(r"```python\n# (\w+)(?:, .*?)?\n(.*?)```", (ROOT / "engine/docs/asgi.md").read_text(), re.DOTALL)
)


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop")


@on_sqlite
@pytest.mark.parametrize("framework", ["Starlette", "Litestar", "Quart"])
def test_app_dispatches_mounts_the_dashboard_and_lends_its_lifespan(framework, shop, make_host):
    stages = []

    async def note_stages():
        stages.append("started")
        yield
        stages.append("stopped")

    async def place() -> dict:
        async with shop.Session() as session:
            session.add(Order())
            await shop.ship.adispatch()
            before = shop.stored()
            await session.commit()
        return {"before": before}

    async def respond(_request):
        return JSONResponse(await place())

    host = make_host(shop.engine, may_operate=lambda request: "ops" in request.query_params)
    routes = [post("/orders")(place) if framework == "Litestar" else Route("/orders", respond, methods=["POST"])]
    names = {"__name__": "shop", "taskflow": host, "routes": routes}
    names["lifespan"] = lambda _app: asynccontextmanager(note_stages)()
    exec(LINES[framework].replace("routes], lifespan", "routes], logging_config=None, lifespan"), names)
    if framework == "Quart":
        host.app.post("/orders")(place)
        host.app.while_serving(note_stages)

    async def main():
        async with host.lifespan(), client_of(host.app) as client:
            assert stages == ["started"]
            assert (await client.post("/orders")).json() == {"before": [0, 0]}
            return [(await client.get(f"/ops/runs/1{query}")).status_code for query in ("", "?ops")]

    assert (shop.run(main), shop.stored(), stages) == ([403, 200], (1, 1), ["started", "stopped"])


def test_lifespan_of_an_app_hands_over_its_state_or_its_failure(make_host):
    @asynccontextmanager
    async def lifespan(_app):
        if host.state:
            raise KeyError("the second time")
        yield {"client": 7}

    async def enter():
        async with host.lifespan():
            return host.state

    host = make_host(create_async_engine("sqlite+aiosqlite://"))
    assert host.lifespan() is None
    host.app = FastAPI(lifespan=lifespan)
    assert asyncio.run(enter()) == {"client": 7}
    with pytest.raises(KeyError, match="the second time"):
        asyncio.run(enter())
    with pytest.raises(BadInput, match=r"taskflow\.app = app"):
        make_host(create_async_engine("sqlite+aiosqlite://"), lifespan=lifespan)


def test_worker_hears_when_the_lifespan_of_an_app_fails_after_its_start(make_host):
    async def pump():
        await broken.wait()
        raise KeyError("the pump")

    @asynccontextmanager
    async def lifespan(_app):
        async with asyncio.TaskGroup() as group:
            group.create_task(pump())
            yield

    broken = asyncio.Event()
    make_host(create_async_engine("sqlite+aiosqlite://")).app = FastAPI(lifespan=lifespan)
    with Lifespan() as entered:
        assert entered.trouble() is None
        call_on_the_loop(broken.set)
        assert "the pump" in wait_for(entered.trouble)


@pytest.mark.parametrize("change", ["assign", "add", "delete"])
def test_sync_session_is_joined_though_a_dependency_began_it_in_another_thread(change, make_host):
    make_host(theirs := create_engine("sqlite:///storage/taskflow.db"))
    Base.metadata.create_all(theirs)
    app, ship = FastAPI(), job("ship")(lambda: None)
    with Session(theirs) as db, db.begin():
        db.add(Order(id=1))

    def loaded():
        with Session(theirs) as db:
            yield db, db.get(Order, 1)

    @app.post("/")
    def view(given: Annotated[tuple, Depends(loaded)], commit: bool):
        db, order = given
        changes = {"assign": lambda _: setattr(order, "shipped", 1), "add": lambda _: db.add(Order())}
        changes.get(change, db.delete)(order)
        ship.dispatch()
        db.commit() if commit else db.rollback()
        return count_runs()

    async def main():
        async with client_of(app) as client:
            return [(await client.post("/", params={"commit": each})).json() for each in (False, True)]

    assert asyncio.run(main()) == [0, 1]


@on_sqlite
def test_request_does_not_join_the_last_one_on_its_connection(shop):
    dispatched = asyncio.Event()

    async def app(scope, _receive, send):
        async with shop.Session() as session:
            if scope["path"] == "/first":
                session.add(Order())
            else:
                await shop.ship.adispatch()
                dispatched.set()
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})
            await dispatched.wait()

    async def main():
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
        with socket.create_server(("127.0.0.1", 0)) as listening:
            serving = asyncio.create_task(server.serve([listening]))
            with socket.create_connection(listening.getsockname()) as client:
                client.sendall(b"GET /first HTTP/1.1\r\nHost: a\r\n\r\nGET /second HTTP/1.1\r\nHost: a\r\n\r\n")
                await dispatched.wait()
            server.should_exit = True
            await serving

    shop.run(main)
    assert shop.stored() == (0, 1)


def test_hosts_with_different_databases_are_refused_until_one_is_chosen(as_outside_pytest, make_host):
    ship = job("ship")(lambda: None)
    first, _same = (make_host(create_async_engine("sqlite+aiosqlite:///first.db")) for _ in range(2))
    migrate()
    assert asyncio.run(ship.adispatch()) == 1
    make_host(create_async_engine("sqlite+aiosqlite:///last.db"))
    with pytest.raises(Refused, match="different databases"):
        asyncio.run(ship.adispatch())
    first.serve()
    assert asyncio.run(ship.adispatch()) == 2


@on_sqlite
def test_apps_own_alembic_leaves_the_engines_tables_alone(shop):
    with engine().connect() as connection:
        changes = compare_metadata(MigrationContext.configure(connection), Base.metadata)
    dropped = [each[1].name for each in changes if each[0] == "remove_table"]
    assert "users" in dropped
    assert not [each for each in dropped if each.startswith("taskflow_")]
