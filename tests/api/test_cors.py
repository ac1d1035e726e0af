import pytest

from shared.settings import settings
from tests.support.people import client, person
from tests.support.site import configure

APP = "https://app.example.com"
ALLOWED = "Access-Control-Allow-Origin"
PREFLIGHT = {"Access-Control-Request-Method": "PATCH", "Access-Control-Request-Headers": "authorization,content-type"}


def allowed(api, path, origin=APP, method="GET"):
    return api.open(path, method=method, headers={"Origin": origin, **PREFLIGHT}).headers.get(ALLOWED)


def test_no_origin_is_allowed_by_default():
    api = client(person())
    assert [allowed(api, "/api/v1/tasks", method=method) for method in ("GET", "OPTIONS")] == [None, None]


def test_only_the_listed_origins_are_allowed_however_they_were_typed():
    configure(CORS_ORIGINS=" HTTPS://App.Example.com:443/, http://[::1]:5173,https://bücher.example ,")
    api = client(person())
    assert settings().cors_origins == (APP, "http://[::1]:5173", "https://xn--bcher-kva.example")
    assert tuple(allowed(api, "/api/v1/tasks", each) for each in settings().cors_origins) == settings().cors_origins
    others = [f"{APP}.example.org", f"{APP}:8443", "http://app.example.com", "https://appxexample.com", "null"]
    assert {allowed(api, "/api/v1/tasks", each) for each in others} == {None}


def test_preflight_needs_no_token_and_errors_can_be_read(taskflow):
    configure(CORS_ORIGINS=APP)
    api = client()
    refused = api.get("/api/v1/tasks", headers={"Origin": APP})
    assert (refused.status_code, refused.headers.getlist(ALLOWED), refused.vary.to_header()) == (401, [APP], "Origin")
    assert "Retry-After" in refused.access_control_expose_headers
    taskflow("down")
    for path in ("/api/v1/tasks/1", "/api/v1/runs"):
        reply = api.options(path, headers={"Origin": APP, **PREFLIGHT})
        assert (reply.status_code, list(reply.access_control_allow_headers)) == (204, ["authorization", "content-type"])
        assert (allowed(api, path), reply.access_control_allow_credentials) == (APP, False)


@pytest.mark.parametrize("origins", [APP, "*"])
def test_it_opens_nothing_but_the_api(origins):
    configure(CORS_ORIGINS=origins)
    api = client(person(admin=True))
    closed = ["/ops", "/ops/login", "/ops/runs", "/ops/api/v1/", "/metrics", "/docs"]
    assert {allowed(api, path, method=method) for path in closed for method in ("GET", "OPTIONS")} == {None}
    assert [allowed(api, path) for path in ("/api/v1/me", "/openapi.json")] == [APP, APP]
