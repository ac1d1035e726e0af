"""The OpenAPI document, and the page that shows it."""

import re
from copy import deepcopy
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from apiflask import APIBlueprint, APIFlask
from flask import Response, current_app, render_template, send_from_directory

from api.bodies import MAX_BODY_BYTES, MAX_DEPTH
from api.examples import examples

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
    "content": {"application/json": {"schema": {}}},
}
#: What `{id}` is the id of, by the first part of the path.
_NOUNS = {"tasks": "task", "users": "user", "exports": "export", "export-schedules": "recurring export", "runs": "run"}

blueprint = APIBlueprint("docs", __name__, enable_openapi=False)


def describe(app: APIFlask) -> None:
    app.description = (
        "Start with `POST /auth/register` or `/auth/login`, and give the `token` to **Authorize**, "
        "or send it as `Authorization: Bearer TOKEN`.\n\n"
        "An error is a sentence in `error`, and a 422 adds `fields`. What the caller may not see is a 404. "
        "To read a whole list, pass each page's `next` as `cursor` until it is null.\n\n"
        "Times go out as `2026-10-28 22:00:00` in UTC, and come in that way or as ISO 8601. "
        "One with no offset is in UTC. A bare date is a day in the caller's zone. "
        f"A body is JSON of less than {MAX_BODY_BYTES:,} bytes, nested at most {MAX_DEPTH} deep."
    )
    # Relative, so that it holds under every host name and behind every proxy. APIFlask would keep the first visitor's.
    app.servers = [{"url": "/"}]
    app.security_schemes = {"bearer": {"type": "http", "scheme": "bearer", "bearerFormat": "JWT"}}
    app.config.update(OPENAPI_VERSION="3.1.0", HTTP_ERROR_SCHEMA=_ERROR, VALIDATION_ERROR_SCHEMA=_INVALID)
    app.spec_processor(_add_what_all_routes_share)
    app.extensions["openapi"] = cache(lambda: app.spec)
    app.register_blueprint(blueprint)


def _add_what_all_routes_share(spec: Any) -> Any:
    # In the order in which they are defined, which begins with registering. APIFlask sorts them by their length.
    defined = (re.sub(r"<\w+:(\w+)>", r"{\1}", rule.rule) for rule in current_app.url_map.iter_rules())
    spec["paths"] = {path: spec["paths"][path] for path in defined if path in spec["paths"]}
    spec["paths"]["/api/v1/runs/{id}/signals/{name}"]["post"]["requestBody"] = _SIGNAL
    for path, operations in spec["paths"].items():
        for operation in operations.values():
            for parameter in operation.get("parameters", ()):
                _describe_parameter(parameter, path)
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


def _describe_parameter(parameter: dict[str, Any], path: str) -> None:
    if parameter["in"] == "path":
        of_id = f"The {_NOUNS[path.split('/')[3]]}'s `id`."
        parameter["description"] = of_id if parameter["name"] == "id" else "The name that the workflow waits for."
        return
    schema = parameter["schema"]
    parameter["description"] = schema.pop("description", None) or parameter.get("description")
    # No query holds a null. With one among its types, the page offers a text box where it could offer the choices.
    if others := [each for each in schema.pop("anyOf", ()) if each != {"type": "null"}]:
        [parameter["schema"]] = others


@blueprint.get("/openapi.json")
def document() -> Any:
    spec = deepcopy(current_app.extensions["openapi"]())
    for (method, path), example in examples().items():
        spec["paths"][f"/api/v1{path}"][method]["requestBody"]["content"]["application/json"]["example"] = example
    return spec


@blueprint.get("/docs")
def page() -> str:
    return render_template("pages/docs.html")


@blueprint.get("/docs/<any('swagger-ui.css', 'swagger-ui-bundle.js'):name>")
def asset(name: str) -> Response:
    package = find_spec("swagger_ui")
    assert package is not None
    return send_from_directory(Path(str(package.origin)).parent / "static", name, max_age=86400)
