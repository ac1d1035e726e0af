"""What every request to the dashboard passes: the host's permission, and the check of its form."""

import logging
from collections.abc import Callable

from flask import Blueprint, current_app, request
from sqlalchemy.exc import DBAPIError
from werkzeug import Response
from werkzeug.exceptions import MethodNotAllowed, NotFound
from werkzeug.local import LocalProxy

from taskflow.base.calling import call
from taskflow.base.errors import BadInput, Forbidden, Refused
from taskflow.dashboard import errors
from taskflow.dashboard.forms import check_form, query_problems
from taskflow.database.belonging import APART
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


def guard(root: Blueprint, may_operate: Callable[[], object] | None) -> None:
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
        if not (isinstance(unmatched, NotFound | MethodNotAllowed) and request.path.startswith(f"{root.url_prefix}/")):
            return None
        try:
            return _finish(_refusal(may_operate) or errors.http_error(unmatched))
        except Refused as error:
            return _finish(errors.refused(error))
        except DBAPIError as error:
            return _finish(errors.database_failed(error))

    root.after_request(_finish)
    root.teardown_request(lambda _error: _keep_apart(False))
    errors.answer_errors(root)


def _keep_apart(apart: bool) -> None:
    if (scope := current_host().scope()) is not None:
        scope[APART] = apart


def _refusal(may_operate: Callable[[], object] | None) -> Response | None:
    """It may answer with a response of its own, such as a redirect to the host's login."""
    if may_operate is None:
        raise Forbidden("The dashboard opens for no one, because the app has given TaskFlow no `may_operate`.")
    try:
        answer = call(lambda: _unwrapped(may_operate()))
    except AttributeError as error:
        log.info("may_operate found no such attribute, as for a visitor who is not logged in: %s", error)
        answer = False
    if isinstance(answer, Response):
        return answer
    # Much is true by accident: an anonymous user, a method that was not called, a view's pair of a text and a status.
    if answer is not None and type(answer) not in (bool, int):
        raise Forbidden(f"`may_operate` must return True or False, not a {answer.__class__.__name__}.")
    if answer != 1:
        raise Forbidden("This is for operators only.")
    return None


def _unwrapped(answer: object) -> object:
    """Every proxy, such as `current_user`, looks as if it could be awaited."""
    return _unwrapped(answer._get_current_object()) if isinstance(answer, LocalProxy) else answer


def _finish(response: Response) -> Response:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    if query_problems() and response.status_code == 200:
        response.status_code = 400
    return response
