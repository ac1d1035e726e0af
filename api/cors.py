"""Letting the pages of CORS_ORIGINS call the API."""

import re

from flask import Flask, Response, request
from flask_cors import CORS

from shared.settings import settings

#: They read a bearer token and no cookie. `/ops` and the pages must never be among them.
_PATHS = re.compile(r"/api/|/openapi\.json\Z")
_READABLE = ["Accept-Ranges", "Content-Disposition", "Content-Range", "ETag", "Location", "Retry-After", "X-Request-ID"]


def allow_origins(app: Flask) -> None:
    if not (origins := settings().cors_origins):
        return
    # Given as text, the brackets of an IPv6 address would be read as a pattern.
    exact = [re.compile(".*" if each == "*" else rf"{re.escape(each)}\Z") for each in origins]
    CORS(app, resources=_PATHS, origins=exact, expose_headers=_READABLE, always_send=False, max_age=3600)

    @app.before_request
    def answer_preflight() -> Response | None:
        """It carries no token. If it were refused, the page could not even read why."""
        return Response(status=204) if request.method == "OPTIONS" and _PATHS.match(request.path) else None
