"""Errors, as pages of the dashboard for people and as JSON for programs."""

import logging

from flask import Blueprint, current_app, jsonify, make_response, request
from sqlalchemy.exc import DBAPIError
from werkzeug import Response
from werkzeug.exceptions import HTTPException

from taskflow.base.errors import BadInput, Forbidden, NotFound, Refused
from taskflow.dashboard.forms import BadField, back, keep_form, own_page
from taskflow.dashboard.pages import render
from taskflow.database import OUTAGES, cause_of
from taskflow.database.errors import affects_every_row

log = logging.getLogger(__name__)
_STATUSES = {NotFound: 404, Forbidden: 403, BadInput: 400, Refused: 409}
#: Not 401 or 403: a host that aborts with one has its own answer, such as its login.
_SENTENCES = {
    400: "The request lacks a field, or cannot be read.",
    404: "There is nothing at this address.",
    405: "This address belongs to a button, and is no page.",
    413: "The form is too large.",
    500: "Something went wrong here. The app's log says what.",
}


def answer_errors(root: Blueprint) -> None:
    root.register_error_handler(Refused, refused)
    root.register_error_handler(DBAPIError, database_failed)
    for status in _SENTENCES:
        root.register_error_handler(status, http_error)


def error_page(sentence: str, status: int) -> Response:
    # A browser asks for HTML by name. Programs accept anything, or JSON.
    if "text/html" not in request.headers.get("Accept", ""):
        return make_response(jsonify(error=sentence), status)
    came_from = own_page((request.referrer or "").removeprefix(request.host_url[:-1]))
    return make_response(render("taskflow/error.html", text=sentence, status=status, came_from=came_from), status)


def refused(error: Refused) -> Response:
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    if request.method != "POST" or isinstance(error, Forbidden) or not current_app.secret_key:
        return error_page(str(error), status)
    if not keep_form(error):
        return error_page(f"{error} Your browser's Back button leads to what you typed.", status)
    return back(f"Nothing was changed. {error}" if isinstance(error, BadField) else str(error), "bad")


def http_error(error: HTTPException) -> Response:
    status = error.code or 500
    response = error_page(_SENTENCES[status], status)
    response.headers.extend((name, value) for name, value in error.get_headers() if name == "Allow")
    return response


def database_failed(error: DBAPIError) -> Response:
    if not (isinstance(error, OUTAGES) or affects_every_row(error)):
        raise error
    log.error("The database is unavailable: %s", cause_of(error))
    response = error_page("The database is unavailable. Try again shortly, or run `taskflow doctor`.", 503)
    response.headers["Retry-After"] = "5"
    return response
