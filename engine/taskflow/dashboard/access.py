"""What every request to the dashboard passes: the host's permission, the check of its form, the answer to an error."""

import logging
from collections.abc import Callable
from functools import partial

from flask import Blueprint, current_app, jsonify, make_response, request
from sqlalchemy.exc import DBAPIError
from werkzeug import Response
from werkzeug.exceptions import HTTPException
from werkzeug.local import LocalProxy

from taskflow.base.calling import call
from taskflow.base.errors import BadInput, Forbidden, NotFound, Refused
from taskflow.dashboard.forms import BadField, back, check_form, keep_form, own_page, query_problems
from taskflow.dashboard.pages import render
from taskflow.dashboard.permission import check_permission
from taskflow.database import OUTAGES, cause_of
from taskflow.database.belonging import APART
from taskflow.database.errors import affects_every_row
from taskflow.hosting import current_host
from taskflow.schedule.loading import load

log = logging.getLogger(__name__)
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; "
    "form-action 'self'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_ADMITTED = "taskflow.admitted"
_HEADINGS = {403: "Not allowed", 404: "Not found"}
_STATUSES = {NotFound: 404, Forbidden: 403, BadInput: 400, Refused: 409}
#: Not 401 or 403: a host that aborts with one has its own answer, such as its login.
_SENTENCES = {
    400: "The request lacks a field, or cannot be read.",
    404: "There is nothing at this address.",
    405: "This address belongs to a button, and is no page.",
    413: "The form is too large.",
    500: "Something went wrong here. The app's log says what.",
}


def guard(root: Blueprint, may_operate: Callable[[], object] | None) -> None:
    below = f"{root.url_prefix}".rstrip("/") + "/"

    @root.url_value_preprocessor
    def leave_forms_to_the_dashboard(_endpoint: str | None, _values: object) -> None:
        # Flask-WTF would refuse every form here, for lack of its own token.
        if theirs := current_app.extensions.get("csrf"):
            theirs.exempt(current_app.view_functions[str(request.endpoint)])

    @root.before_request
    def admit() -> Response | None:
        if request.endpoint == "taskflow.static":
            return None
        if instead := _refusal(may_operate):
            return instead
        current_host().check_caller()
        if not current_app.secret_key:
            raise Refused("The dashboard's forms need the app to have a SECRET_KEY.")
        if request.method == "POST":
            check_form()
        if any("\0" in value for value in request.values.values()):
            raise BadInput("No name holds a NUL character.")
        load()
        # The app's own hooks may have changed its session, and nothing here commits that.
        if current_app.view_functions[str(request.endpoint)].__module__.startswith("taskflow."):
            _keep_apart(True)
        return None

    @root.before_app_request
    def answer_unknown_address() -> Response | None:
        """A request that matches no route belongs to no blueprint, so none of this one's handlers would see it."""
        unmatched = request.routing_exception
        if not (unmatched and unmatched.code in (404, 405) and request.path.startswith(below)):
            return None
        try:
            return _finish(_refusal(may_operate) or _http_error(unmatched))
        except Refused as error:
            return _finish(_refused(error))
        except DBAPIError as error:
            return _finish(_database_failed(error))

    root.after_request(_finish)
    root.teardown_request(lambda _error: _keep_apart(False))
    root.register_error_handler(Refused, _refused)
    root.register_error_handler(DBAPIError, _database_failed)
    for status in _SENTENCES:
        root.register_error_handler(status, _http_error)


def _keep_apart(apart: bool) -> None:
    if (scope := current_host().scope()) is not None:
        scope[APART] = apart


def _refusal(may_operate: Callable[[], object] | None) -> Response | None:
    ask = None if may_operate is None else partial(call, lambda: _unwrapped(may_operate()))
    instead = check_permission(ask, Response)
    request.environ[_ADMITTED] = instead is None
    return instead


def _unwrapped(answer: object) -> object:
    """Every proxy, such as `current_user`, looks as if it could be awaited."""
    return _unwrapped(answer._get_current_object()) if isinstance(answer, LocalProxy) else answer


def _finish(response: Response) -> Response:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    if query_problems() and response.status_code == 200:
        response.status_code = 400
    return response


def error_page(sentence: str, status: int) -> Response:
    """A page of the dashboard for people, and JSON for programs."""
    # A browser asks for HTML by name. Programs accept anything, or JSON.
    if "text/html" not in request.headers.get("Accept", ""):
        return make_response(jsonify(error=sentence), status)
    came_from = own_page((request.referrer or "").removeprefix(request.host_url[:-1]))
    template = "taskflow/error.html" if request.environ.get(_ADMITTED) else "taskflow/refusal.html"
    heading = _HEADINGS.get(status, "That did not work")
    return make_response(render(template, heading=heading, text=sentence, status=status, came_from=came_from), status)


def _refused(error: Refused) -> Response:
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    if request.method != "POST" or isinstance(error, Forbidden) or not current_app.secret_key:
        return error_page(str(error), status)
    if not keep_form(error):
        return error_page(f"{error} Your browser's Back button leads to what you typed.", status)
    return back(f"Nothing was changed. {error}" if isinstance(error, BadField) else str(error), "bad")


def _http_error(error: HTTPException) -> Response:
    status = error.code or 500
    response = error_page(_SENTENCES[status], status)
    response.headers.extend((name, value) for name, value in error.get_headers() if name == "Allow")
    return response


def _database_failed(error: DBAPIError) -> Response:
    if not (isinstance(error, OUTAGES) or affects_every_row(error)):
        raise error
    log.error("The database is unavailable: %s", cause_of(error))
    response = error_page("The database is unavailable. Try again shortly, or run `taskflow doctor`.", 503)
    response.headers["Retry-After"] = "5"
    return response
