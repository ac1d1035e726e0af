import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import jwt
import pytest
import time_machine

from api.app import create_app
from shared.mail.sending import outbox
from shared.settings import settings
from shared.users.tokens import login_token
from taskflow import clock
from taskflow.hosting.keys import generate_key
from tests.support.ledger import all_runs, work_off
from tests.support.mail_server import text_of
from tests.support.people import PASSWORD, client, person
from tests.support.site import configure

ANA = {"name": "Ana", "email": "ana@example.com", "password": PASSWORD}


def log_in(api, email="ana@example.com", password=PASSWORD, **options):
    return api.post("/api/v1/auth/login", json={"email": email, "password": password}, **options)


def me(token):
    return client().get("/api/v1/me", headers={"Authorization": f"Bearer {token}"})


def test_register_then_log_in_however_the_address_is_typed(database):
    api = client()
    made = api.post("/api/v1/auth/register", json=ANA | {"email": " Ana@Example.COM "})
    assert (made.status_code, made.json["user"]["email"]) == (201, "ana@example.com")
    assert me(log_in(api, "ANA@example.com ").json["token"]).json == made.json["user"]

    again = api.post("/api/v1/auth/register", json=ANA)
    assert (again.status_code, list(again.json["fields"])) == (422, ["email"])
    assert api.post("/api/v1/auth/register", json=ANA | {"email": "b@example.com", "admin": True}).status_code == 422
    assert [(each.job, each.queue) for each in all_runs()] == [("users:welcome", "mail")]


def test_each_kind_of_bad_token_is_named():
    ana = person()
    token = login_token(ana)
    claims = jwt.decode(token, options={"verify_signature": False})
    with time_machine.travel(clock.now() - timedelta(days=1, minutes=1)):
        expired = login_token(ana)
    bad = {"": "missing", "é.x": "not valid", expired: "expired"}
    bad |= {jwt.encode(claims, "x" * 32): "not valid", jwt.encode(claims, None, "none"): "not valid"}
    for each, cause in bad.items():
        assert (me(each).status_code, cause in me(each).json["error"]) == (401, True)

    assert me(token).status_code == 200
    configure(APP_KEY=generate_key(), APP_PREVIOUS_KEYS=settings().app_key)
    assert me(token).status_code == 401, "an older key opens no token"


def test_new_password_ends_older_tokens(taskflow):
    api = client(person())
    program = taskflow("tokens:create", "ana@example.com").strip()
    changed = api.patch("/api/v1/me", json={"timezone": "europe/warsaw", "reminders": "off"}).json
    assert (changed["timezone"], changed["reminders"], changed["name"]) == ("Europe/Warsaw", False, "Ana")
    assert api.patch("/api/v1/me", json={"admin": True}).status_code == 422

    fresh = api.patch("/api/v1/me", json={"password": "a new password", "current_password": PASSWORD}).json["token"]
    assert [api.get("/api/v1/me").status_code, me(program).status_code, me(fresh).status_code] == [401, 401, 200]


def test_programs_token_lasts_until_it_is_revoked(taskflow):
    person()
    token = taskflow("tokens:create", " ANA@example.com", "--label", "ci").strip()
    with time_machine.travel(clock.now() + timedelta(days=400)):
        assert me(token).status_code == 200
    assert token not in taskflow("tokens:list", "--json")
    for takeover in ({"password": "a new password"}, {"email": "eve@example.com"}):
        assert (
            client().patch("/api/v1/me", json=takeover, headers={"Authorization": f"Bearer {token}"}).status_code == 403
        )
    taskflow("tokens:revoke", 1)
    assert me(token).json == {"error": "The token has been revoked."}


def test_throttle_treats_known_and_unknown_addresses_alike_and_ends():
    person()
    api = client()
    answers = {
        email: [
            (reply.status_code, reply.json["error"][:20]) for reply in [log_in(api, email, "wrong") for _ in range(6)]
        ]
        for email in ("ana@example.com", "nobody@example.com")
    }
    assert answers["ana@example.com"] == answers["nobody@example.com"]
    assert [status for status, _ in answers["ana@example.com"]] == [401] * 5 + [429]
    assert 0 < int(log_in(api).headers["Retry-After"]) <= 60
    with time_machine.travel(clock.now() + timedelta(seconds=61)):
        assert {log_in(api).status_code for _ in range(7)} == {200}


def test_throttle_holds_for_parallel_tries_through_separate_apps(database):
    apps = [create_app(), create_app()]
    person()
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda app: log_in(client(app=app)).status_code, apps * 8)) == {200}
        statuses = list(threads.map(lambda app: log_in(client(app=app), password="wrong").status_code, apps * 8))
    assert sorted(statuses) == [401] * 5 + [429] * 11


@pytest.mark.parametrize(("proxies", "other_client_gets"), [(0, 429), (1, 200)])
def test_forwarded_address_counts_only_behind_a_configured_proxy(proxies, other_client_gets):
    configure(TRUSTED_PROXIES=proxies)
    person()
    api = client()
    for forged in range(5):
        log_in(api, password="wrong", headers={"X-Forwarded-For": f"192.0.2.{forged}, 198.51.100.1:500{forged}"})
    assert log_in(api, headers={"X-Forwarded-For": "198.51.100.1"}).status_code == 429
    assert log_in(api, headers={"X-Forwarded-For": "198.51.100.2"}).status_code == other_client_gets


def test_forgotten_password_is_reset_by_a_link_that_works_once(database):
    person()
    api = client()
    replies = [
        api.post("/api/v1/auth/forgot-password", json={"email": f"{name}@example.com"}) for name in ("ana", "nobody")
    ]
    assert [(each.status_code, each.json) for each in replies] == [(202, replies[0].json)] * 2
    work_off()
    [mail] = outbox
    link, token = re.search(r"(/reset-password\?token=(\S+))", text_of(mail)).groups()

    def reset(password):
        return api.post("/api/v1/auth/reset-password", json={"token": token, "password": password})

    assert (api.get(link).status_code, me(token).status_code, reset("short").status_code) == (200, 401, 422)
    with time_machine.travel(clock.now() + timedelta(hours=2)):
        assert "expired" in reset("a new password").json["error"]
    assert api.post(link, data={"password": "a new password"}).status_code == 200
    assert list(reset("yet another one").json["fields"]) == ["token"]
    assert [log_in(api).status_code, log_in(api, password="a new password").status_code] == [401, 200]


def test_with_registration_closed_an_admin_creates_and_deactivates(database):
    configure(REGISTRATION="closed")
    root = person("Root", admin=True)
    admin, stranger = client(root), client()
    assert stranger.post("/api/v1/auth/register", json=ANA).status_code == 403
    path = f"/api/v1/users/{admin.post('/api/v1/users', json=ANA).json['id']}"
    token = log_in(stranger).json["token"]

    assert admin.patch(path, json={"active": False}).json["active"] is False
    work_off()
    assert (me(token).status_code, log_in(stranger).status_code, outbox) == (401, 401, [])
    assert admin.get("/api/v1/users").json["data"] == [{"id": root.id, "name": "Root"}]
    assert [each["active"] for each in admin.get("/api/v1/users?details=true").json["data"]] == [True, False]
    assert "only active admin" in admin.patch(f"/api/v1/users/{root.id}", json={"admin": False}).json["error"]

    admin.patch(path, json={"active": True, "admin": True})
    assert (me(token).status_code, log_in(stranger).json["user"]["admin"]) == (401, True)
