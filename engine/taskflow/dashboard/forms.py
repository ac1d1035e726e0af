"""The proof that a form came from the dashboard, and the way back to its page."""

import hmac
import secrets

from flask import redirect, request, session, url_for
from werkzeug import Response

from taskflow.base.errors import Forbidden
from taskflow.database.schema import MAX_ID

# Apart from the host's own, so that neither shows or spends the other's.
CSRF, NOTICES = "taskflow.csrf", "taskflow.notices"


def csrf_token() -> str:
    return str(session.setdefault(CSRF, secrets.token_urlsafe(24)))


def check_form() -> None:
    expected = session.get(CSRF)
    if not expected or not hmac.compare_digest(request.form.get("csrf", "").encode(), expected.encode()):
        raise Forbidden("The form has expired, or did not come from here. Reload the page and try again.")


def back(message: str, kind: str = "good", *, to: str | None = None) -> Response:
    """Return to the page that the form was on, and say what happened."""
    session[NOTICES] = [*session.get(NOTICES, [])[-2:], (kind, message)]
    return redirect(to or own_page(request.form.get("back")), 303)


def home() -> str:
    return url_for("taskflow.overview.index")


def own_page(path: str | None) -> str:
    """Never a page elsewhere, whatever a link asks for."""
    return path if path and path.startswith(home()) and path.isprintable() else home()


def page_cursor(name: str = "before") -> int | None:
    before = request.args.get(name, type=int)
    return before if before and 0 < before <= MAX_ID else None
