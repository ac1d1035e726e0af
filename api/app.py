"""The Flask app."""

import logging
import re
import secrets
import time
from collections.abc import Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from apiflask import APIFlask
from flask import Response, request
from jinja2 import ChoiceLoader, PackageLoader
from werkzeug.middleware.proxy_fix import ProxyFix
from werkzeug.routing import IntegerConverter

from api import health, links, openapi, ops, passwords, v1
from api.admission import admit_in_turns
from api.bodies import MAX_BODY_BYTES, JsonRequest
from api.cors import allow_origins
from api.downloads import DownloadSlots
from api.errors import answer_errors
from api.tracing import trace_requests
from shared.settings import settings
from shared.users.tokens import LOGIN_LASTS
from taskflow.hosting.keys import subkey
from taskflow.hosting.logs import current_request_id, log_context
from workers.loading import load

log = logging.getLogger("taskflow.http")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; "
    "form-action 'self'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class RowIdConverter(IntegerConverter):
    """A number that no id can have is a 404, not an overflow in the database."""

    regex = "[0-9]{1,18}"


def create_app(threads: int = 16) -> APIFlask:
    """`threads` is how many requests are worked on at once."""
    load()
    app = APIFlask(__name__, title="TaskFlow", version="1", docs_path=None, spec_path=None, json_errors=False)
    app.request_class = JsonRequest
    app.jinja_loader = ChoiceLoader([PackageLoader("templates", "."), PackageLoader("taskflow.dashboard")])
    app.jinja_options = {"trim_blocks": True, "lstrip_blocks": True}
    app.url_map.converters["int"] = RowIdConverter
    app.url_map.strict_slashes = False
    app.json.sort_keys = False  # type: ignore[attr-defined]
    app.config.update(
        MAX_CONTENT_LENGTH=MAX_BODY_BYTES,
        SECRET_KEY=subkey("session"),
        SESSION_COOKIE_NAME="taskflow_ops",
        SESSION_COOKIE_SAMESITE="Lax",
        SESSION_COOKIE_SECURE=settings().app_url.startswith("https://"),
        PERMANENT_SESSION_LIFETIME=LOGIN_LASTS,
    )
    app.extensions["downloads"] = DownloadSlots(threads)
    trace_requests(app)
    admit_in_turns(app, threads)
    allow_origins(app)
    answer_errors(app)
    openapi.describe(app)
    for blueprint in (*v1.blueprints, health.blueprint, links.blueprint, passwords.blueprint):
        app.register_blueprint(blueprint)
    ops.mount(app)
    app.after_request(_finish)
    proxies = settings().trusted_proxies
    # Each proxy adds an address, but passes on one scheme.
    proxied = ProxyFix(app.wsgi_app, x_for=proxies, x_proto=min(proxies, 1))
    app.wsgi_app = _with_request_id(proxied)  # type: ignore[method-assign]
    return app


def _with_request_id(app: WSGIApplication) -> Any:
    def identified(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        offered = environ.get("HTTP_X_REQUEST_ID", "")
        request_id = offered if re.fullmatch(r"[A-Za-z0-9._-]{1,64}", offered) else secrets.token_hex(8)
        environ["taskflow.began"] = time.monotonic()
        with log_context(request_id=request_id):
            return app(environ, start_response)

    return identified


def _finish(response: Response) -> Response:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    response.headers["X-Request-ID"] = str(current_request_id())
    fields = {"ms": round((time.monotonic() - request.environ["taskflow.began"]) * 1000, 1)}
    level = logging.DEBUG if request.blueprint == "health" else logging.INFO
    # Never the query string: the links in mail carry their tokens there.
    log.log(level, "%s %s %d", request.method, request.path[:200], response.status_code, extra=fields)
    return response
