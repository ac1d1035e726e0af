"""The OpenAPI document, and the page that shows it."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from apiflask import APIBlueprint, APIFlask
from flask import Response, render_template, send_from_directory

from api.bodies import MAX_BODY_BYTES, MAX_DEPTH

_ERROR = {"type": "object", "required": ["error"], "properties": {"error": {"type": "string"}}}
_FIELDS = {"type": "object", "additionalProperties": {"type": "array", "items": {"type": "string"}}}
_INVALID = {
    "type": "object",
    "required": ["error", "fields"],
    "properties": {"error": {"type": "string"}, "fields": _FIELDS},
}
#: APIFlask can describe only a body that is an object.
_SIGNAL = {
    "required": False,
    "description": "Any JSON value but null, which the workflow's wait returns. With no body, it returns true.",
    "content": {"application/json": {"schema": {}, "example": {"by": 3}}},
}
#: Refused until a password is typed, since one from an example would be known to everyone.
_NEW_USER = {"name": "Ana", "email": "ana@example.com", "password": "", "timezone": "Europe/Berlin"}
#: Left to itself, /docs would fill every field with "string", and its Execute button would store that.
_EXAMPLES = {
    ("post", "/auth/register"): _NEW_USER,
    ("post", "/users"): _NEW_USER,
    ("post", "/tasks"): {"title": "Call Ben", "due_at": "2040-01-15"},
    ("patch", "/tasks/{id}"): {"status": "in_progress"},
    ("patch", "/me"): {"overdue_reminders": False},
    ("patch", "/users/{id}"): {"overdue_reminders": False},
    ("post", "/exports"): {"status": "todo,in_progress", "separator": ";", "timezone": "Europe/Berlin"},
    ("post", "/export-schedules"): {"cron": "0 8 * * mon", "format": "xlsx", "assigned_to": "me", "paused": True},
    ("patch", "/export-schedules/{id}"): {"paused": True},
}

blueprint = APIBlueprint("docs", __name__, enable_openapi=False)


def describe(app: APIFlask) -> None:
    app.description = (
        "Times go out as `2026-10-28 22:00:00` in UTC, and come in that way or as ISO 8601. "
        "A bare date is a day in the caller's zone. "
        f"A body is JSON of less than {MAX_BODY_BYTES:,} bytes, nested at most {MAX_DEPTH} deep."
    )
    # Relative, so that it holds under every host name and behind every proxy. APIFlask would keep the first visitor's.
    app.servers = [{"url": "/"}]
    app.security_schemes = {"bearer": {"type": "http", "scheme": "bearer", "bearerFormat": "JWT"}}
    app.config.update(OPENAPI_VERSION="3.1.0", HTTP_ERROR_SCHEMA=_ERROR, VALIDATION_ERROR_SCHEMA=_INVALID)
    app.spec_processor(_add_what_all_routes_share)
    app.register_blueprint(blueprint)


def _add_what_all_routes_share(spec: Any) -> Any:
    spec["paths"]["/api/v1/runs/{id}/signals/{name}"]["post"]["requestBody"] = _SIGNAL
    for (method, path), example in _EXAMPLES.items():
        spec["paths"][f"/api/v1{path}"][method]["requestBody"]["content"]["application/json"]["example"] = example
    for path, operations in spec["paths"].items():
        for operation in operations.values():
            errors = {"503": "Maintenance, too many requests, or the database or the storage is away. See Retry-After."}
            if "/auth/" not in path or path.endswith("/logout"):
                operation["security"] = [{"bearer": []}]
                errors["401"] = "The token is missing, expired, revoked or forged."
            if "requestBody" in operation:
                errors |= {
                    "400": "The body is not JSON.",
                    "408": "It came too slowly.",
                    "413": "The body is too large.",
                }
            for status, description in errors.items():
                content = {"application/json": {"schema": {"$ref": "#/components/schemas/HTTPError"}}}
                operation["responses"][status] = {"description": description, "content": content}
    return spec


@blueprint.get("/docs")
def page() -> str:
    return render_template("pages/docs.html")


@blueprint.get("/docs/<any('swagger-ui.css', 'swagger-ui-bundle.js'):name>")
def asset(name: str) -> Response:
    package = find_spec("swagger_ui")
    assert package is not None
    return send_from_directory(Path(str(package.origin)).parent / "static", name, max_age=86400)
