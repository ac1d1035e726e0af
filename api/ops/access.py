"""Who may use the dashboard."""

from collections.abc import Collection

from flask import redirect, request, session, url_for
from werkzeug import Response

from api.credentials import bearer_token
from shared.errors import Unauthenticated
from shared.users.tokens import API, Bearer, bearer_of
from taskflow import Forbidden
from taskflow.database import reading


def operator(scopes: Collection[str] = (API,)) -> Bearer:
    """The admin behind this request's token or session."""
    with reading() as db:
        bearer = bearer_of(db, _token(), scopes)
    if not (user := bearer.user).admin:
        raise Forbidden(f"{user.email} is no longer an admin." if user.was_admin else "This is for admins only.")
    return bearer


def _token() -> str:
    if "token" in session:
        return str(session["token"])
    if "Authorization" not in request.headers:
        raise Unauthenticated("Log in as an admin, or send an admin's token.")
    return bearer_token()


def may_operate() -> bool | Response:
    try:
        return operator().user.admin
    except Unauthenticated:
        return redirect(url_for("ops_login.form", next=request.full_path if request.method == "GET" else None))
