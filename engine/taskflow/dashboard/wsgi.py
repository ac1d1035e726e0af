"""The dashboard as a WSGI app of its own, which every host but a Flask app mounts."""

from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from flask import Flask, request
from flask.sessions import SecureCookieSessionInterface

from taskflow.dashboard.mounting import mount
from taskflow.dashboard.visits import MAX_FORM_BYTES, VISIT, Visit
from taskflow.hosting.current import per_host
from taskflow.hosting.keys import subkey


def serve(visit: Visit, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    place = {"SCRIPT_NAME": visit.prefix.rstrip("/"), "PATH_INFO": visit.page.rstrip("/") or "/"}
    as_wsgi = {name: path.encode(errors="replace").decode("latin-1") for name, path in place.items()}
    return _app()({**environ, **as_wsgi, VISIT: visit}, start_response)


class _Sessions(SecureCookieSessionInterface):
    """The cookie goes only to the dashboard, wherever that is mounted."""

    def get_cookie_name(self, app: Flask) -> str:
        return _visit().cookie

    def get_cookie_path(self, app: Flask) -> str:
        return request.script_root or "/"

    def get_cookie_secure(self, app: Flask) -> bool:
        return request.is_secure


@per_host
def _app() -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config.update(
        DEBUG=False,  # whatever FLASK_DEBUG says
        SECRET_KEY=subkey("dashboard"),
        SESSION_COOKIE_SAMESITE="Lax",
        MAX_CONTENT_LENGTH=MAX_FORM_BYTES,
        MAX_FORM_MEMORY_SIZE=MAX_FORM_BYTES,
    )
    app.session_interface = _Sessions()
    mount(app, may_operate=_is_admitted, path="/")
    return app


def _is_admitted() -> bool:
    if (refusal := _visit().refusal) is not None:
        raise refusal
    return True


def _visit() -> Visit:
    visit: Visit = request.environ[VISIT]
    return visit
