"""The dashboard mounted in async apps."""

import asyncio
import threading
from urllib.parse import unquote, urlencode

import httpx
import litestar
import pytest
import quart
from fastapi import FastAPI, HTTPException
from sqlalchemy import literal, make_url, select
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.routing import Mount, Router

from taskflow.asgi import TaskFlow
from taskflow.dashboard import asgi
from taskflow.dashboard.asgi import asgi_app
from taskflow.dashboard.visits import MAX_FORM_BYTES
from taskflow.hosting import settings
from tests.support.dashboards import HTML, addresses, form_of
from tests.support.ledger import all_runs, run

FORM = {"Content-Type": "application/x-www-form-urlencoded"}


def anyone(request):
    return True


def in_fastapi(may_operate=anyone, at="/ops", **options):
    app = FastAPI(**options)
    app.mount(at, asgi_app(may_operate))
    return app


def in_starlette(may_operate=anyone, at="/ops"):
    app = Starlette()
    app.mount(at, asgi_app(may_operate))
    return app


def in_litestar(may_operate=anyone, at="/ops"):
    return litestar.Litestar(
        [litestar.asgi(at, is_mount=True, copy_scope=True)(asgi_app(may_operate))], logging_config=None
    )


def in_quart(may_operate=anyone, at="/ops"):
    app = quart.Quart("shop")
    own = app.asgi_app
    routes = Router([Mount(at, asgi_app(may_operate))], default=own)
    app.asgi_app = lambda scope, *io: (routes if scope["type"] == "http" else own)(scope, *io)
    return app


def client_of(app, *, root="", stripped="", scheme="http"):
    """A proxy has `stripped` the start of each path, and the server is told of a `root` path."""

    async def proxy(scope, receive, send):
        await app(scope | {"path": scope["path"].removeprefix(stripped)}, receive, send)

    transport = httpx.ASGITransport(proxy, root_path=root)
    return httpx.AsyncClient(transport=transport, base_url=f"{scheme}://shop.test", headers=HTML, follow_redirects=True)


def get(app, path="/ops/", **options):
    return asyncio.run(client_of(app, **options).get(path, follow_redirects=False))


@pytest.mark.parametrize(
    ("make", "proxy", "prefix"),
    [
        (in_fastapi, {}, "/ops"),
        (in_fastapi, {"root": "/api"}, "/api/ops"),
        (in_fastapi, {"root": "/api", "stripped": "/api"}, "/api/ops"),
        (lambda: in_starlette(at="/jobs"), {}, "/jobs"),
        (lambda: in_starlette(at="/büro/ops"), {}, "/büro/ops"),
        (lambda: in_starlette(at="/"), {}, ""),
        (in_litestar, {}, "/ops"),
        (in_litestar, {"root": "/jobs"}, "/jobs/ops"),
        (in_quart, {}, "/ops"),
        (in_quart, {"root": "/api"}, "/api/ops"),
    ],
)
def test_every_link_and_form_works_wherever_it_is_mounted(failed, make, proxy, prefix):
    async def operate():
        client = client_of(make(), **proxy)
        page = await client.get(f"{prefix}/runs/{failed}/")
        action, fields = form_of(page.text, "/retry")
        links = {each for each in addresses(page.text) if not each.endswith(("/retry", "/forget"))}
        assert {f"{prefix}/", f"{prefix}/jobs", f"{prefix}/static/style.css"} <= set(map(unquote, links))
        for each in links:
            assert (await client.get(each, follow_redirects=False)).status_code == 200, each
        assert "<title>Jobs" in (await client.get(f"{prefix}/jobs")).text
        assert "# TYPE taskflow_" in (await client.get(f"{prefix}/metrics")).text
        assert "There is nothing at this address" in (await client.get(f"{prefix}/nothing")).text
        assert (await client.post(action, data=fields | {"csrf": "forged"})).status_code == 403
        assert run(failed).state == "failed"

        after = await client.post(action, data=fields)
        assert after.url.path == f"{prefix}/runs/{failed}"
        assert f'Retried <a href="{prefix}/runs/{failed}">' in after.text

    asyncio.run(operate())
    assert run(failed).state == "queued"


@pytest.mark.parametrize("make", [in_fastapi, in_litestar, in_quart])
def test_overview_needs_no_trailing_slash(make):
    assert "<title>Overview" in asyncio.run(client_of(make()).get("/ops")).text


@pytest.mark.parametrize("elsewhere", ["//other.test/", "/\\other.test/", "https://other.test/"])
def test_form_never_leads_to_another_site_from_the_root(failed, elsewhere):
    async def post():
        client = client_of(in_starlette(at="/"))
        action, fields = form_of((await client.get(f"/runs/{failed}")).text, "/retry")
        return await client.post(action, data=fields | {"back": elsewhere}, follow_redirects=False)

    assert asyncio.run(post()).headers["Location"] == "/"


def test_cookie_is_the_dashboards_alone():
    cookie, *flags = (
        get(in_fastapi(), "/api/ops/schedule", root="/api", scheme="https").headers["Set-Cookie"].split("; ")
    )
    assert cookie.startswith("taskflow_dashboard=")
    assert set(flags) == {"Path=/api/ops", "HttpOnly", "Secure", "SameSite=Lax"}


async def says_yes(request):
    return True


async def says_no(request):
    return False


async def has_no_user(request):
    return request.state.user.is_admin


@pytest.mark.parametrize(
    ("may_operate", "status"),
    [
        (lambda request: 1, 200),
        (says_yes, 200),
        (lambda request: says_yes(request), 200),
        (lambda request: says_no(request), 403),
        (None, 403),
        (lambda request: None, 403),
        (lambda request: "yes", 403),
        (lambda request: request.is_disconnected, 403),
        (lambda request: request.state.user.is_admin, 403),
        (has_no_user, 403),
        (lambda request: RedirectResponse("/login"), 307),
    ],
)
def test_only_true_admits_and_only_static_files_are_public(may_operate, status):
    app = in_fastapi(may_operate)
    assert [get(app, page).status_code for page in ("/ops/runs", "/ops/metrics")] == [status, status]
    assert get(app, "/ops/static/style.css").status_code == 200
    assert get(app, "/ops/static/%2e%2e/metrics").status_code == 404


def raising(error):
    def may_operate(request):
        raise error

    return may_operate


@pytest.mark.parametrize(
    ("make", "may_operate"),
    [
        (in_fastapi, raising(HTTPException(401))),
        (in_litestar, raising(litestar.exceptions.NotAuthorizedException())),
        (in_litestar, raising(HTTPException(401))),
        (in_quart, lambda request: quart.abort(401)),
        (in_quart, raising(HTTPException(401))),
    ],
)
def test_may_operate_can_raise_the_frameworks_exception(make, may_operate):
    assert get(make(may_operate)).status_code == 401


def test_apps_own_handler_answers_that_exception():
    handlers = {HTTPException: lambda request, error: PlainTextResponse("Ask Ada.", error.status_code)}
    assert get(in_fastapi(raising(HTTPException(401)), exception_handlers=handlers)).text == "Ask Ada."


def test_async_may_operate_runs_in_the_requests_task_and_a_plain_one_off_the_loop():
    seen = []

    async def note_task(request):
        seen.append(asyncio.current_task())

    async def ask():
        await client_of(in_fastapi(note_task)).get("/ops/")
        await client_of(in_fastapi(lambda request: seen.append(threading.current_thread()))).get("/ops/")
        return asyncio.current_task()

    assert asyncio.run(ask()) is seen[0]
    assert seen[1] is not threading.current_thread()


@pytest.mark.usefixtures("as_outside_pytest")
def test_actions_commit_by_themselves_beside_the_apps_async_session(database, failed, monkeypatch):
    monkeypatch.setenv("TASKFLOW_KEY", settings().app_key)
    url = make_url(settings().database_url)
    driver = "sqlite+aiosqlite" if database == "sqlite" else "postgresql+asyncpg"
    engine = create_async_engine(url.set(drivername=driver))
    session, app = AsyncSession(engine), FastAPI()

    async def may_operate(request):
        return await session.scalar(select(literal(1)))

    async def operate():
        client = client_of(app)
        for page, ending in ((f"runs/{failed}", "/retry"), ("schedule", "/trigger")):
            action, fields = form_of((await client.get(f"/ops/{page}")).text, ending)
            assert "notices good" in (await client.post(action, data=fields)).text
        await session.close()
        await engine.dispose()

    app.mount("/ops", TaskFlow(engine, may_operate=may_operate).dashboard)
    asyncio.run(operate())
    assert [each.state for each in all_runs()] == ["queued", "queued"]


def test_form_that_may_operate_has_read_still_arrives(failed):
    read = []

    async def reads(request):
        read.append(b"".join([chunk async for chunk in request.stream()]))
        return True

    async def post():
        client = client_of(in_fastapi(reads))
        action, fields = form_of((await client.get(f"/ops/runs/{failed}")).text, "/retry")

        async def in_chunks():
            for char in urlencode(fields):
                yield char.encode()

        await client.post(action, content=in_chunks(), headers=FORM)
        return urlencode(fields).encode()

    assert asyncio.run(post()) in read
    assert run(failed).state == "queued"


def test_endless_form_is_cut_off_and_a_stalled_one_given_up(monkeypatch):
    async def endless():
        while True:
            yield b"x" * (MAX_FORM_BYTES // 4)

    async def stalled():
        yield b"queue="
        await asyncio.Event().wait()

    def post(content):
        return asyncio.run(client_of(in_fastapi()).post("/ops/queues/pause", content=content, headers=FORM))

    assert post(endless()).status_code == 413
    monkeypatch.setattr(asgi, "FORM_SECONDS", 0.01)
    assert post(stalled()).status_code == 408


@pytest.mark.parametrize(
    ("kind", "received", "answers"),
    [
        ("lifespan", ["startup", "shutdown"], ["lifespan.startup.complete", "lifespan.shutdown.complete"]),
        ("websocket", ["connect"], ["websocket.close"]),
    ],
)
def test_other_scopes_are_answered(kind, received, answers):
    messages, sent = iter(received), []

    async def receive():
        return {"type": f"{kind}.{next(messages)}"}

    async def send(message):
        sent.append(message["type"])

    asyncio.run(asgi_app(anyone)({"type": kind}, receive, send))
    assert sent == answers


def test_making_the_mount_imports_no_flask(site):
    code = "import sys, taskflow.dashboard.asgi as it; it.asgi_app(None); print({'flask', 'werkzeug'} & {*sys.modules})"
    assert site.run("python", "-I", "-c", code).stdout == "set()\n"
