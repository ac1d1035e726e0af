"""The dashboard as an ASGI app, around its WSGI app."""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from io import BytesIO
from typing import Any, cast
from wsgiref.types import StartResponse, WSGIEnvironment

from a2wsgi import WSGIMiddleware
from starlette.concurrency import run_in_threadpool
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from taskflow.base.errors import Forbidden, Refused
from taskflow.dashboard.permission import OPERATORS_ONLY, check_permission
from taskflow.dashboard.visits import MAX_FORM_BYTES, VISIT, Visit, is_static

MayOperate = Callable[[Request], object]
#: How long a browser may take to send a form.
FORM_SECONDS = 30.0


def asgi_app(may_operate: MayOperate | None) -> ASGIApp:
    """It opens to the requests for which `may_operate`, which may be an `async def`, returns True."""
    in_threads = cast(ASGIApp, WSGIMiddleware(cast(Any, _serve)))

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        prefix, page = _place(scope)
        body = await _read_body(Request(scope, receive))
        if isinstance(body, Response):
            await body(scope, receive, send)
            return
        request = Request(scope, _replaying(body, receive))
        instead = Forbidden(OPERATORS_ONLY) if is_static(page) else await _ask(may_operate, request)
        if isinstance(instead, Response):
            await instead(scope, receive, send)
        else:
            await in_threads({**scope, VISIT: (Visit(prefix, page, instead), body)}, receive, send)

    async def dashboard(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await in_threads(scope, receive, send)  # which closes a websocket, and sees a lifespan through
        elif "starlette.exception_handlers" in scope:  # then the app's own handlers answer an HTTPException
            await answer(scope, receive, send)
        else:
            await ExceptionMiddleware(answer)({**scope}, receive, send)

    return dashboard


def _place(scope: Scope) -> tuple[str, str]:
    """The dashboard's prefix, and the page below it."""
    root, path = scope.get("root_path", "").rstrip("/"), scope["path"]
    if handler := scope.get("route_handler"):
        # Litestar takes its mount off the path, and does not add it to the root path.
        return root + scope["litestar_app"].route_reverse(handler.name or str(handler)), path
    # The path repeats the mount. Only some servers and proxies have it repeat their own part of the root path too.
    tails = (root[start:] for start, char in enumerate(root) if char == "/")
    return root, path.removeprefix(next((each for each in tails if f"{path}/".startswith(f"{each}/")), ""))


async def _read_body(request: Request) -> bytes | Response:
    """Here and not in a thread, which a slow client would hold. Both `may_operate` and the page can then read it."""
    body = bytearray()
    try:
        async with asyncio.timeout(FORM_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_FORM_BYTES:
                    return PlainTextResponse("The form is too large.", 413)
    except (TimeoutError, ClientDisconnect):
        return PlainTextResponse("The form did not arrive in time.", 408)
    return bytes(body)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


async def _ask(may_operate: MayOperate | None, request: Request) -> Response | Exception | None:
    """What to send or to raise in place of the page, if anything."""
    outcome: Future[object] = Future()
    try:
        # In the request's own task, by which the app may keep and close its sessions.
        outcome.set_result(may_operate and await _call(may_operate, request))
    except Exception as error:
        outcome.set_exception(error)
    try:
        return check_permission(None if may_operate is None else outcome.result, Response)
    except Refused as error:
        return error
    except Exception as error:
        from werkzeug import exceptions

        # Quart's `abort` raises these, and Quart never sees a request to a mount.
        if isinstance(error, exceptions.HTTPException):
            return error
        raise


async def _call(may_operate: MayOperate, request: Request) -> object:
    answer: object
    if inspect.iscoroutinefunction(may_operate):
        answer = may_operate(request)
    else:
        answer = await run_in_threadpool(may_operate, request)
    while inspect.isawaitable(answer):
        answer = await answer
    return answer


def _serve(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    from taskflow.dashboard.wsgi import serve  # with Flask, which an app that never opens the dashboard is spared

    visit, body = environ["asgi.scope"][VISIT]
    environ.pop("HTTP_TRANSFER_ENCODING", None)
    return serve(visit, {**environ, "wsgi.input": BytesIO(body), "CONTENT_LENGTH": str(len(body))}, start_response)
