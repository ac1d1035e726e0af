"""Every error as one sentence: in JSON for programs, on a page for people."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from apiflask import APIFlask, HTTPError
from flask import Response, jsonify, make_response, render_template, request
from pydantic import ValidationError
from werkzeug.exceptions import HTTPException

from api.bodies import MAX_BODY_BYTES
from shared.errors import Invalid, TooMany, Unauthenticated
from shared.fields import problems_of, spell_problems
from shared.storage import StorageError
from taskflow import BadInput, Forbidden, NotFound, Refused
from taskflow.dashboard import error_page
from taskflow.database import OUTAGES, cause_of
from taskflow.hosting.logs import current_request_id

log = logging.getLogger(__name__)
_STATUSES = {NotFound: 404, Unauthenticated: 401, Forbidden: 403, BadInput: 400, Refused: 409}
_PLAINER = {
    404: "There is nothing at this address.",
    405: "This address does not take that method.",
    413: f"The body must be smaller than {MAX_BODY_BYTES:,} bytes.",
}


@dataclass
class Problem(Exception):
    status: int
    sentence: str
    headers: Mapping[str, str] = field(default_factory=dict)
    fields: Mapping[str, list[str]] | None = None


def retry_after(seconds: int) -> dict[str, str]:
    return {"Retry-After": str(seconds)}


def answer_errors(app: APIFlask) -> None:
    for kind in (Exception, HTTPError):
        app.register_error_handler(kind, answer)


def as_problem(error: Exception) -> Problem:
    match error:
        case Problem():
            return error
        case HTTPError(__cause__=ValidationError() as cause) | (ValidationError() as cause):
            return _invalid(problems_of(cause))
        case Invalid():
            return _invalid({error.field: [str(error)]})
        case TooMany():
            return Problem(429, str(error), retry_after(error.retry_after))
        case Refused():
            status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
            return Problem(status, str(error), {"WWW-Authenticate": "Bearer"} if status == 401 else {})
        case HTTPException(code=int(status)):
            headers = {name: value for name, value in error.get_headers() if name != "Content-Type"}
            return Problem(status, _PLAINER.get(status, str(error.description)), headers)
        case StorageError():
            log.error("%s %s", error, cause_of(error.__cause__ or error))
            return Problem(503, str(error), retry_after(10))
        case _ if isinstance(error, OUTAGES):
            log.error("The database is unavailable: %s", cause_of(error))
            return Problem(503, "The database is unavailable. Try again shortly.", retry_after(5))
    log.error("A request failed.", exc_info=error)
    return Problem(500, f"Something went wrong here. The log has it under request {current_request_id()}.")


def _invalid(fields: Mapping[str, list[str]]) -> Problem:
    return Problem(422, spell_problems(fields), fields=fields)


def answer(error: Exception) -> Response:
    problem = as_problem(error)
    if "taskflow" in request.blueprints:
        response = make_response(error_page(problem.sentence, problem.status))
    # A browser asks for HTML by name. Programs accept anything, or JSON.
    elif "text/html" in request.headers.get("Accept", "") and not request.path.startswith("/api/"):
        response = make_response(
            render_template("pages/message.html", title="That did not work", text=problem.sentence)
        )
    else:
        response = jsonify({"error": problem.sentence} | ({"fields": problem.fields} if problem.fields else {}))
    response.status_code = problem.status
    response.headers.update(problem.headers)
    return response
