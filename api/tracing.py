"""A span for each request. It names the route and never the address, since the links in mail carry tokens."""

from contextlib import ExitStack

from flask import Flask, Response, g, request

from taskflow.hosting.logs import current_request_id
from taskflow.monitoring import is_tracing, mark_failed, span

_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}


def trace_requests(app: Flask) -> None:
    app.before_request(_begin)
    app.after_request(_note_status)
    app.teardown_request(_end)


def _begin() -> None:
    if not is_tracing() or request.blueprint == "health":
        return
    from opentelemetry.propagate import extract

    method = request.method if request.method in _METHODS else "_OTHER"
    route = {"http.route": request.url_rule.rule} if request.url_rule else {}
    attributes = {"http.request.method": method, "url.scheme": request.scheme, **route}
    attributes["taskflow.request_id"] = str(current_request_id())
    name = " ".join([method.replace("_OTHER", "HTTP"), *route.values()])
    g.tracing = ExitStack()
    g.span = g.tracing.enter_context(span(name, "SERVER", attributes, context=extract(request.headers)))


def _note_status(response: Response) -> Response:
    if "span" in g:
        g.span.set_attribute("http.response.status_code", response.status_code)
        if response.status_code >= 500:
            mark_failed(g.span, str(response.status_code))
    return response


def _end(_error: BaseException | None) -> None:
    if tracing := g.pop("tracing", None):
        tracing.close()
