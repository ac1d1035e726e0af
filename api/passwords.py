"""The pages for a forgotten password: asking for a link, and using it."""

from apiflask import APIBlueprint
from flask import Response, make_response, render_template, request
from pydantic import ValidationError

from api.admission import hashes_passwords
from api.credentials import client_address
from api.errors import as_problem
from api.v1.auth import Reset
from shared.addresses import normalise_address
from shared.errors import Invalid, Unauthenticated
from shared.fields import problems_of
from shared.users.login import allow_reset_request, log_in, reset_password
from shared.users.tables import User
from shared.users.tokens import address_of_reset, user_to_reset
from taskflow import Refused
from taskflow.database import reading
from workers.jobs.password_reset import mail_reset_link

blueprint = APIBlueprint("passwords", __name__, enable_openapi=False)


@blueprint.get("/forgot-password")
def ask_for_address() -> str:
    return render_template("pages/forgot.html")


@blueprint.post("/forgot-password")
def send_link() -> Response:
    try:
        email = normalise_address(request.form.get("email", ""))
        allow_reset_request(email, client_address())
    except Refused as error:
        problem = as_problem(error)
        page = render_template("pages/forgot.html", problem=problem.sentence)
        return make_response(page, problem.status, dict(problem.headers))
    mail_reset_link.dispatch(email)
    text = f"If {email} has an account, a link is on its way. It works once, within an hour."
    return make_response(render_template("pages/message.html", title="Check your mail", text=text))


@blueprint.get("/reset-password")
def ask_for_password(problem: str | None = None) -> str:
    try:
        with reading() as db:
            user = user_to_reset(db, _token())
    except Unauthenticated as error:
        return render_template("pages/forgot.html", dead_link=str(error))
    return render_template("pages/reset.html", user=user, problem=problem)


@blueprint.post("/reset-password")
@hashes_passwords
def set_password() -> str | tuple[str, int]:
    try:
        user = _reset(Reset(token=_token(), password=request.form.get("password", "")))
    except ValidationError as error:
        return ask_for_password(" ".join(problems_of(error).get("password", []))), 422
    except Unauthenticated:
        return ask_for_password(), 422
    return render_template("pages/changed.html", user=user)


def _reset(given: Reset) -> User:
    try:
        return reset_password(given.token, given.password)
    except Invalid:
        # The first click of two has used the link. Asking as a login does gives a used link no free guesses.
        return log_in(address_of_reset(given.token), given.password, client_address())


def _token() -> str:
    return request.args.get("token", "").strip()
