"""The dashboard on a server of its own, for whoever has its token on this machine."""

import hmac
import os
import re
import secrets
import socket
from collections.abc import Iterable
from urllib.parse import quote
from wsgiref.types import StartResponse, WSGIEnvironment

from werkzeug import Request, Response
from werkzeug.serving import BaseWSGIServer, WSGIRequestHandler, make_server
from werkzeug.utils import redirect

from taskflow.base.errors import Forbidden, Refused
from taskflow.dashboard.visits import Visit
from taskflow.dashboard.wsgi import serve
from taskflow.hosting import current_host

ADDRESS = "127.0.0.1"
#: Any port, since a tunnel may begin at another. Any other name could be a web site's, which it has pointed here.
_OWN_HOST = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::(?P<port>\d{1,5}))?", re.ASCII | re.IGNORECASE)


class BehindToken:
    """A WSGI app. It is at the host's `dashboard_path`, where the links in alerts lead."""

    def __init__(self) -> None:
        self._token = secrets.token_urlsafe(32)
        self._prefix = current_host().dashboard_path.rstrip("/")
        self._home = quote(f"{self._prefix}/")

    def url(self, port: int) -> str:
        return f"http://{ADDRESS}:{port}{self._home}?token={self._token}"

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request = Request(environ)
        if not (host := _OWN_HOST.fullmatch(request.headers.get("Host", ""))):
            return Response(f"The dashboard answers only to {ADDRESS} and localhost.", 400)(environ, start_response)
        # A browser keeps one set of cookies for all the ports of a host.
        port = host["port"] or 80
        cookie = f"taskflow_token_{port}"
        if "token" in request.args or not f"{request.path}/".startswith(f"{self._prefix}/"):
            response = redirect(self._home, 303)
            response.headers["Cache-Control"] = "no-store"
            if self._is_token(request.args.get("token", "")):
                response.set_cookie(cookie, self._token, path=self._prefix or "/", httponly=True, samesite="Lax")
            return response(environ, start_response)
        admitted = any(map(self._is_token, request.cookies.getlist(cookie)))
        refusal = None if admitted else Forbidden("Open the address that `taskflow dashboard` printed as it started.")
        visit = Visit(
            self._prefix, request.path.removeprefix(self._prefix), refusal, cookie=f"taskflow_dashboard_{port}"
        )
        return serve(visit, environ, start_response)

    def _is_token(self, given: str) -> bool:
        return hmac.compare_digest(given.encode(), self._token.encode())


class _Handler(WSGIRequestHandler):
    #: Each connection has a thread, which it keeps while silent for this many seconds.
    timeout = 30

    def log(self, type: str, message: str, *args: object) -> None:
        """Nothing, since each line would quote a request, and the first has the token."""


def listen(app: BehindToken, port: int) -> BaseWSGIServer:
    try:
        # Werkzeug would print advice of its own and exit.
        listener = socket.create_server((ADDRESS, port))
    except OSError as error:
        problem = os.strerror(error.errno or 0)
        raise Refused(f"The dashboard cannot have port {port}: {problem}. Give another with --port.") from error
    with listener:
        return make_server(ADDRESS, port, app, threaded=True, request_handler=_Handler, fd=listener.fileno())
