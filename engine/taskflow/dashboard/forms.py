"""Forms: the proof that one came from the dashboard, what was typed into it, and the way back to its page.

A mistake is told beside its field, and the form keeps its values. Templates draw such a field with the macro `field`
of `parts.html`.
"""

import hmac
import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import TypeVar

from flask import redirect, request, session, url_for
from werkzeug import Response

from taskflow import clock
from taskflow.base.errors import BadInput, Forbidden, Refused
from taskflow.dashboard.visits import VISIT, Proof, Visit
from taskflow.database.schema import MAX_ID

# Apart from the host's own, so that neither shows or spends the other's.
CSRF, NOTICES = "taskflow.csrf", "taskflow.notices"
T = TypeVar("T")
_REFUSED = "taskflow.refused"
#: The session may be a cookie, which holds 4 kB.
_MAX_KEPT = 2000


def csrf_field() -> str:
    return proof.field if (proof := _hosts_proof()) else "csrf"


def csrf_token() -> str:
    return proof.token() if (proof := _hosts_proof()) else str(session.setdefault(CSRF, secrets.token_urlsafe(24)))


def check_form() -> None:
    if _hosts_proof():
        return
    expected = session.get(CSRF)
    if not expected or not hmac.compare_digest(request.form.get("csrf", "").encode(), expected.encode()):
        raise Forbidden("The form has expired, or did not come from here. Reload the page and try again.")


def _hosts_proof() -> Proof | None:
    visit: Visit | None = request.environ.get(VISIT)
    return visit.proof if visit else None


def back(message: str, kind: str = "good", *, to: str | None = None) -> Response:
    """Return to the page that the form was on, and say what happened."""
    session[NOTICES] = [*session.get(NOTICES, [])[-2:], (kind, message)]
    return redirect(to or own_page(request.form.get("back")), 303)


def home() -> str:
    return url_for("taskflow.overview.index")


def address_of(page: str = "") -> str:
    """The overview's ends in a slash, except in a Flask app."""
    return home().rstrip("/") + page if page else home()


def own_page(path: str | None) -> str:
    """Never a page elsewhere, whatever a link asks for. To a browser, two slashes of either kind begin a host."""
    is_own = path and path.startswith(home()) and path.isprintable() and not path.startswith(("//", "/\\"))
    return path if path and is_own else home()


def page_cursor(name: str = "before") -> int | None:
    before = request.args.get(name, type=int)
    return before if before and 0 < before <= MAX_ID else None


class BadField(BadInput):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(problem)
        self.name = name


@dataclass
class Typed:
    """What a form held, and what is wrong with it, by the names of its fields."""

    values: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)


@contextmanager
def about_field(name: str) -> Iterator[None]:
    """In a view that is posted to, a refusal from this block is told beside that field."""
    try:
        yield
    except (BadField, Forbidden):
        raise
    except Refused as error:
        raise BadField(name, str(error)) from error


def posted(name: str, parse: Callable[[str], T]) -> T:
    """A posted field. If `parse` refuses it, the view ends, and the form's page says why."""
    with about_field(name):
        return parse(request.form.get(name, ""))


def asked(name: str, parse: Callable[[str], T]) -> T | None:
    """A field of the query, or None if it is blank. If `parse` refuses it, it is None too, and the page says why."""
    text = request.values.get(name, "").strip()
    try:
        return parse(text) if text else None
    except Refused as error:
        query_problems()[name] = str(error)
        return None


def optional_time(text: str | None) -> datetime | None:
    return clock.parse_instant(text) if text else None


def query_problems() -> dict[str, str]:
    problems: dict[str, str] = request.environ.setdefault("taskflow.problems", {})
    return problems


def keep_form(error: Refused) -> bool:
    """Save the posted form for the next page. False means that it is too long for that."""
    values = {name: value for name, value in request.form.items() if name not in (csrf_field(), "back", "confirmed")}
    form = asdict(Typed(values, {error.name: str(error)} if isinstance(error, BadField) else {}))
    if fits := len(json.dumps(form)) <= _MAX_KEPT:
        session[_REFUSED] = {request.script_root + request.path: form}
    return fits


def typed_into(posts_to: str | None) -> Typed:
    """For the form that posts to this path or, with none, for the one that made the query."""
    if posts_to is None:
        return Typed(request.args.to_dict(), query_problems())
    return Typed(**request.environ.get(_REFUSED, {}).get(posts_to, {}))


def take_kept_form() -> None:
    """From the session to this request, so that only one page shows it."""
    if _REFUSED in session:
        request.environ[_REFUSED] = session.pop(_REFUSED)
