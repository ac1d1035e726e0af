import hmac
import secrets

from apiflask import APIBlueprint
from flask import redirect, render_template, request, session, url_for
from werkzeug import Response

from api.admission import hashes_passwords
from api.credentials import client_address
from api.errors import as_problem
from api.ops.access import operator
from shared.addresses import normalise_address
from shared.users.login import log_in
from shared.users.tokens import log_out, login_token
from taskflow import Forbidden, Refused
from taskflow.dashboard import check_form, own_page

blueprint = APIBlueprint("ops_login", __name__, url_prefix="/ops", enable_openapi=False)
#: The login form's own CSRF token. Unlike the dashboard's, it outlasts a login or logout in another tab.
_PROOF = "login.csrf"


@blueprint.get("/login")
def form() -> str:
    try:
        if "token" in session:
            operator()
    except Refused as error:
        return _form(f"Your login has ended. {error}")
    return _form()


@blueprint.post("/login")
@hashes_passwords
def login() -> Response | tuple[str, int, dict[str, str]]:
    try:
        _check_proof()
        email = normalise_address(request.form.get("email", ""))
        user = log_in(email, request.form.get("password", ""), client_address())
        if not user.admin:
            raise Forbidden("The dashboard is for admins only.")
    except Refused as error:
        problem = as_problem(error)
        return _form(problem.sentence), problem.status, dict(problem.headers)
    # The same person's other tabs keep their forms.
    _end_login(forget_forms=session.get("user") != user.id)
    session.update(token=login_token(user), user=user.id)
    return redirect(own_page(request.args.get("next")), 303)


@blueprint.post("/logout")
def logout() -> Response:
    if "token" in session:  # or another tab has logged out already
        check_form()
        _end_login(forget_forms=True)
    return redirect(url_for(".form"), 303)


def _form(problem: str | None = None) -> str:
    proof = session.setdefault(_PROOF, secrets.token_urlsafe(24))
    return render_template("ops/login.html", problem=problem, proof=proof)


def _check_proof() -> None:
    # Tabs that open at once each start a session, and only one cookie survives. The browser vouches for the others.
    vouched = request.headers.get("Sec-Fetch-Site") == "same-origin"
    given, expected = request.form.get("csrf", "").encode(), session.get(_PROOF, "").encode()
    if not (vouched or (expected and hmac.compare_digest(given, expected))):
        check_form()


def _end_login(*, forget_forms: bool) -> None:
    """On the server too, since a copy of the cookie may be anywhere."""
    if "token" in session:
        log_out(session.pop("token"))
    for name in set(session) - {_PROOF} if forget_forms else ():
        del session[name]
