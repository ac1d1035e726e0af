"""Every route, as a stranger, another member and an admin. A new route fails here until it is listed."""

from api.app import create_app
from tests.support.ledger import work_off
from tests.support.people import PASSWORD, client, person, task
from tests.support.site import configure
from workers.jobs.welcome import welcome

OPEN, OWNERS_ONLY, NEEDS_LINK = (200, 200, 200), (401, 404, 404), (401, 401, 401)
OPS_PAGE = (302, 403, 200)
#: Even an admin is refused without the form's CSRF token.
OPS_FORM = (302, 403, 403)
EXPECTED = {
    "GET /ops/metrics": OPS_PAGE,
    **dict.fromkeys(
        ["GET /", "GET /healthz", "GET /readyz", "GET /openapi.json", "GET /docs", "GET /static/docs.js"], OPEN
    ),
    **dict.fromkeys(
        ["GET /docs/swagger-ui.css", "GET /ops/static/style.css", "GET /ops/login", "GET /reset-password"], OPEN
    ),
    **dict.fromkeys(["GET /download", "GET /unsubscribe", "POST /unsubscribe"], NEEDS_LINK),
    **dict.fromkeys(
        [f"POST /api/v1/auth/{each}" for each in ("register", "login", "forgot-password")], (422, 422, 422)
    ),
    **dict.fromkeys(["POST /api/v1/auth/reset-password", "POST /reset-password"], (422, 422, 422)),
    **dict.fromkeys([f"GET /api/v1/{each}" for each in ("me", "users", "tasks", "exports")], (401, 200, 200)),
    "POST /api/v1/auth/logout": (401, 204, 204),
    "PATCH /api/v1/me": (401, 200, 200),
    "POST /api/v1/users": (401, 403, 201),
    "PATCH /api/v1/users/1": (401, 403, 200),
    "POST /api/v1/tasks": (401, 201, 201),
    "GET /api/v1/tasks/1": (401, 404, 200),
    "PATCH /api/v1/tasks/1": (401, 404, 200),
    "DELETE /api/v1/tasks/1": (401, 404, 204),
    "POST /api/v1/exports": (401, 202, 202),
    **dict.fromkeys(
        ["GET /api/v1/exports/1", "DELETE /api/v1/exports/1", "GET /api/v1/exports/1/download"], OWNERS_ONLY
    ),
    "GET /api/v1/export-schedules": (401, 200, 200),
    "POST /api/v1/export-schedules": (401, 422, 422),
    **{f"{method} /api/v1/export-schedules/1": OWNERS_ONLY for method in ("GET", "PATCH", "DELETE")},
    "POST /api/v1/runs": (401, 403, 202),
    # Run 1 is an export's, whose job is internal.
    **dict.fromkeys(["GET /api/v1/runs/1", "POST /api/v1/runs/1/signals/go"], (401, 403, 404)),
    "GET /metrics": (401, 403, 200),
    "GET /forgot-password": OPEN,
    "POST /forgot-password": (400, 400, 400),
    "POST /ops/login": (403, 403, 403),
    "POST /ops/logout": (303, 303, 303),
    **{f"GET /ops{page}": OPS_PAGE for page in ("", "/schedule", "/schedule/entry", "/runs", "/runs/1", "/exports")},
    "GET /ops/failures": OPS_PAGE,
    "GET /ops/limits": OPS_PAGE,
    **{f"POST /ops/limits/{action}": OPS_FORM for action in ("pause", "resume", "set", "reset")},
    "GET /ops/runs/retry": (*OPS_PAGE[:2], 303),  # with no state, back to the filter
    **{f"GET /ops/jobs{page}": OPS_PAGE for page in ("", "/job")},
    **{f"GET /ops/mail{page}": OPS_PAGE for page in ("", "/1", "/1/html")},
    **{f"POST /ops/schedule/{action}": OPS_FORM for action in ("pause", "continue", "trigger", "backfill")},
    "POST /ops/schedule/cancel-backfill": OPS_FORM,
    **{f"POST /ops/{action}": OPS_FORM for action in ("up", "queues/pause", "runs/retry", "runs/1/retry")},
    **{
        f"POST /ops/runs/1/{action}": OPS_FORM
        for action in ("start", "signal", "rename-step", "forget-step", "retry-from")
    },
}
BODIES = {
    "/api/v1/users": {"name": "New", "email": "new@example.com", "password": PASSWORD},
    "/api/v1/tasks": {"title": "New"},
    "/api/v1/runs": {"job": "tasks:remind"},
}


def test_every_route_answers_each_caller_as_it_should(database):
    configure(MAIL_URL=None)
    app, ana = create_app(), person()
    task(ana, "Ana's secret")
    client(ana, app).post("/api/v1/exports")
    client(ana, app).post("/api/v1/export-schedules", json={"cron": "@daily", "q": "secret"})
    welcome.dispatch(ana.id)
    work_off()
    users = (None, person("Ben"), person("Root", admin=True))

    found = {}
    for rule in app.url_map.iter_rules():
        values = {
            "id": 1,
            "name": "go" if "signals" in rule.rule else "swagger-ui.css",
            "action": "pause",
            "verb": "retry",
        }
        values["filename"] = "docs.js" if rule.endpoint == "static" else "style.css"
        path = rule.build({name: values[name] for name in rule.arguments})[1]
        for method in rule.methods - {"HEAD", "OPTIONS"}:
            query = {"name": "tasks:remind"} if path.endswith(("/entry", "/job")) else {}
            callers = [client(user, app) for user in users]  # anew, since one route logs them out
            replies = [
                each.open(path, method=method, json=BODIES.get(path, {}), query_string=query) for each in callers
            ]
            found[f"{method} {path}"] = tuple(reply.status_code for reply in replies)
            assert not any(b"secret" in reply.data for reply in replies[:2] if "swagger" not in path), path
    assert found == EXPECTED
