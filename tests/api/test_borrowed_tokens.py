"""A token gives no access that outlives it."""

from datetime import timedelta

import pytest
import time_machine
from sqlalchemy import func, select

from shared.exports.links import download_token
from shared.exports.tables import Export
from shared.mail.sending import outbox
from shared.users.tables import logins
from shared.users.tokens import login_token, reset_token, unsubscribe_token
from taskflow import clock
from taskflow.database import reading
from taskflow.schedule.built_in.housekeeping import prune
from tests.support.ledger import work_off
from tests.support.mail_server import text_of
from tests.support.people import PASSWORD, client, csrf, holder, person
from tests.support.site import configure

ME, USERS, LOGOUT = "/api/v1/me", "/api/v1/users", "/api/v1/auth/logout"
ADDRESS, NEW_PASSWORD = {"email": "eve@example.com"}, {"password": "a new password"}
CONFIRMED = {"current_password": PASSWORD}


def log_in(email="ana@example.com"):
    return client().post("/api/v1/auth/login", json={"email": email, "password": PASSWORD})


def submit(browser, path, page):
    form = {"csrf": csrf(browser.get(page)), "email": "ana@example.com", "password": PASSWORD}
    assert browser.post(path, data=form).status_code == 303


@pytest.mark.parametrize("path", [ME, f"{USERS}/1"])
@pytest.mark.parametrize("change", [ADDRESS, NEW_PASSWORD, ADDRESS | NEW_PASSWORD])
def test_own_address_and_password_change_only_with_the_current_password(path, change):
    api = client(person(admin=True))
    for guess in ({}, {"current_password": None}, {"current_password": ""}, {"current_password": "a guess"}):
        refused = api.patch(path, json=change | guess)
        assert (refused.status_code, list(refused.json["fields"])) == (422, ["current_password"])
    work_off()
    assert (log_in().status_code, outbox) == (200, [])

    assert api.patch(path, json=change | CONFIRMED).status_code == 200
    work_off()
    [mail] = outbox
    assert mail["To"] == "ana@example.com"
    assert ("eve@example.com" in text_of(mail)) == ("email" in change)
    assert (log_in().status_code, api.get(ME).status_code) == (401, 401)


@pytest.mark.parametrize("first", [{}, {"admin": False}, {"active": False}, {"admin": False, "active": False}])
def test_admin_made_with_a_borrowed_login_cannot_take_the_lenders_account(database, taskflow, first):
    borrowed = client(person(admin=True))
    new = {"name": "Other", "email": "other@example.com", "password": PASSWORD, "admin": True}
    assert borrowed.post(USERS, json=new).status_code == 201
    other = holder(log_in(new["email"]).json["token"])

    assert other.patch(f"{USERS}/1", json=first | ADDRESS).status_code == 403
    assert other.patch(f"{USERS}/1", json=first).status_code == 200
    for change in (ADDRESS, NEW_PASSWORD, NEW_PASSWORD | CONFIRMED):
        assert other.patch(f"{USERS}/1", json=change).status_code == 403
    taskflow("users:update", "ana@example.com", "--active", "--admin")
    assert log_in().status_code == 200


def test_profile_sent_back_with_the_same_address_needs_no_password():
    changed = client(person()).patch(ME, json={"name": "Anna", "email": "ANA@example.com"})
    work_off()
    assert (changed.status_code, changed.json["token"], outbox) == (200, None, [])


def test_guesses_at_the_current_password_share_the_logins_throttle():
    api = client(person())
    guesses = [api.patch(ME, json=ADDRESS | {"current_password": "a guess"}).status_code for _ in range(6)]
    assert guesses == [422] * 5 + [429]
    assert (api.patch(ME, json=ADDRESS | CONFIRMED).status_code, log_in().status_code) == (429, 429)


def test_new_address_ends_logins_and_mailed_links_for_good(taskflow):
    api = client(ana := person())
    program = holder(taskflow("tokens:create", ana.email))
    api.post("/api/v1/exports")
    work_off()
    with reading() as db:
        links = [f"/download?token={download_token(ana, db.get_one(Export, 1))}"]
    links.append(f"/unsubscribe?token={unsubscribe_token(ana)}")
    reset = {"token": reset_token(ana), **NEW_PASSWORD}
    assert [client().get(link).status_code for link in links] == [200, 200]

    fresh = api
    for address in ("eve@example.com", ana.email):
        fresh = holder(fresh.patch(ME, json={"email": address} | CONFIRMED).json["token"])
        assert [each.get(ME).status_code for each in (api, fresh, program)] == [401, 200, 200]
        assert [client().get(link).status_code for link in links] == [401, 401]
        assert client().post("/api/v1/auth/reset-password", json=reset).status_code == 422


def test_old_address_is_told_of_a_change_by_an_admin_or_an_operator_but_not_of_a_refused_one(taskflow):
    person()
    admin = client(person("Root", admin=True))
    assert admin.patch(f"{USERS}/1", json={"email": "root@example.com"}).status_code == 422
    assert admin.patch(f"{USERS}/1", json=ADDRESS).status_code == 200
    taskflow("users:update", "eve@example.com", "--email", "third@example.com")
    work_off()
    assert [mail["To"] for mail in outbox] == ["ana@example.com", "eve@example.com"]


def test_admins_program_token_manages_members_and_no_more(database, taskflow):
    root, member, admin = person("Root", admin=True), person(), person("Ben", admin=True)
    former = person("Cleo", admin=True)
    taskflow("users:update", former.email, "--inactive")
    program = holder(taskflow("tokens:create", root.email))
    new = {"name": "New", "email": "new@example.com", "password": PASSWORD}

    refused = [(user, change) for user in (root, member, admin) for change in (ADDRESS, NEW_PASSWORD | CONFIRMED)]
    refused += [(member, {"admin": True}), (former, {"active": True})]
    refused += [(admin, {"admin": False}), (admin, {"active": False})]
    for user, change in refused:
        assert program.patch(f"{USERS}/{user.id}", json=change).status_code == 403, (user.name, change)
    assert program.post(USERS, json=new | {"admin": True}).status_code == 403

    assert program.post(USERS, json=new).status_code == 201
    for change in ({"name": "Anna", "email": member.email, "admin": False}, {"active": False}, {"active": True}):
        assert program.patch(f"{USERS}/{member.id}", json=change).status_code == 200


def test_programs_token_cannot_read_a_reset_link_in_caught_mail(taskflow):
    configure(MAIL_URL=None)
    ana = person(admin=True)
    program = holder(taskflow("tokens:create", ana.email))
    program.post("/api/v1/auth/forgot-password", json={"email": ana.email})
    work_off()
    for page in ("/ops/mail/1", "/ops/mail/1/html"):
        assert (program.get(page).status_code, client(ana).get(page).status_code) == (403, 200)


def test_logout_ends_this_login_and_no_other(taskflow):
    ana = person()
    this, other, program = client(ana), client(ana), holder(taskflow("tokens:create", ana.email))
    assert [each.post(LOGOUT).status_code for each in (this, this, program)] == [204, 401, 403]
    assert [each.get(ME).status_code for each in (this, other, program)] == [401, 200, 200]


def test_logout_works_in_maintenance_mode(taskflow):
    api = client(person())
    taskflow("down")
    assert (api.get(ME).status_code, api.post(LOGOUT).status_code) == (503, 204)
    taskflow("up")
    assert api.get(ME).status_code == 401


@pytest.mark.parametrize("path", ["/ops/logout", "/ops/login"])
def test_copy_of_the_cookie_is_dead_after_a_logout_or_a_new_login(path):
    person(admin=True)
    browser, copy = client(), client()
    submit(browser, "/ops/login", "/ops/login")
    copy.set_cookie("taskflow_ops", browser.get_cookie("taskflow_ops").value)
    assert copy.get("/ops").status_code == 200
    submit(browser, path, "/ops")
    assert (copy.get("/ops").status_code, copy.get("/metrics").status_code) == (302, 401)


def test_records_of_logins_are_pruned_only_once_they_have_expired(database):
    ana = person()
    with time_machine.travel(clock.now() - timedelta(days=3)):
        login_token(ana)
    api = client(ana)
    prune.dispatch()
    work_off()
    with reading() as db:
        assert db.scalar(select(func.count()).select_from(logins)) == 1
    assert api.get(ME).status_code == 200


def test_registration_tells_a_client_of_only_a_few_taken_addresses():
    person()
    api = client()

    def register(email):
        return api.post("/api/v1/auth/register", json={"name": "A", "email": email, "password": PASSWORD}).status_code

    assert [register("ana@example.com") for _ in range(11)] == [422] * 10 + [429]
    assert register("free@example.com") == 429
