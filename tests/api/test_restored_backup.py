"""A restore takes rows away and gives their ids out again. Tokens and links that name them are still about."""

import json
from datetime import timedelta

import pytest
from sqlalchemy import text

from shared.exports.links import download_token
from shared.exports.tables import Export
from shared.migrations import migrate
from shared.users.tables import User
from shared.users.tokens import login_token, reset_token, unsubscribe_token
from taskflow.database import on_postgresql, reading, transaction
from tests.support.ledger import work_off
from tests.support.people import PASSWORD, client, holder, person
from tests.support.release import on_first_release

ME = "/api/v1/me"
ISSUE = """
    import json
    from shared.database import transaction
    from shared.exports.tables import Export
    from shared.users import tokens
    from tests.support.ledger import work_off
    from tests.support.people import client, person

    ana, ben = person(admin=True), person("Ben")
    client(ben).post("/api/v1/exports")
    work_off()
    with transaction() as db:
        metrics, api = tokens.create_token(db, ana, "metrics")[1], tokens.create_token(db, ben)[1]
    print(json.dumps({
        "metrics": metrics, "api": api, "login": tokens.login_token(ben), "reset": tokens.reset_token(ben),
        "download": tokens.download_token(ben, 1), "unsubscribe": tokens.unsubscribe_token(ben),
    }))
"""


def restore(**last_ids):
    """Leave each table as a backup would that was taken when this was its last id."""
    with transaction() as db:
        for table, last in last_ids.items():
            db.execute(text(f"DELETE FROM {table} WHERE id > {last}"))
            rewind = f"UPDATE sqlite_sequence SET seq = {last} WHERE name = '{table}'"
            db.execute(text(f"ALTER SEQUENCE {table}_id_seq RESTART {last + 1}" if on_postgresql() else rewind))


def reset(token):
    return client().post("/api/v1/auth/reset-password", json={"token": token, "password": "a new password"})


def wants_reminders(user_id):
    with reading() as db:
        return db.get_one(User, user_id).reminders


@pytest.fixture
def old(empty_database):
    """What the first release gave out, on its database after the upgrade."""
    issued = json.loads(on_first_release(ISSUE).splitlines()[-1])
    migrate()
    return issued


@pytest.mark.parametrize("next_owner", ["ana", "ben"])
def test_programs_token_does_not_open_the_next_token_with_its_id(database, taskflow, next_owner):
    person(admin=True)
    person("Ben")
    metrics = holder(taskflow("tokens:create", "ana@example.com", "--scope", "metrics"))
    revoked = holder(taskflow("tokens:create", "ana@example.com"))
    taskflow("tokens:revoke", 2)
    restore(tokens=0)
    fresh = [holder(taskflow("tokens:create", f"{next_owner}@example.com")) for _ in range(2)]
    assert [each.get(ME).status_code for each in (metrics, revoked, *fresh)] == [401, 401, 200, 200]


@pytest.mark.parametrize("next_name", ["Ana", "Ben"])
def test_nothing_of_a_lost_user_opens_the_next_user_with_their_id(database, next_name):
    lost = person()
    login, link, unsubscribe = login_token(lost), reset_token(lost), unsubscribe_token(lost)
    restore(users=0)
    assert person(next_name).id == lost.id
    assert (holder(login).get(ME).status_code, reset(link).status_code) == (401, 422)
    assert client().post(f"/unsubscribe?token={unsubscribe}").status_code == 401
    assert wants_reminders(lost.id)


def test_download_link_does_not_open_the_next_export_with_its_id(database):
    api = client(ana := person())
    api.post("/api/v1/exports")
    work_off()
    with reading() as db:
        link = f"/download?token={download_token(ana, db.get_one(Export, 1))}"
    assert client().get(link).status_code == 200
    restore(exports=0)
    assert api.post("/api/v1/exports").json["id"] == 1
    work_off()
    assert client().get(link).status_code == 404


def test_login_that_began_and_ended_after_the_backup_stays_ended(database):
    api = client(person())
    api.post("/api/v1/auth/logout")
    with transaction() as db:
        db.execute(text("DELETE FROM service_logins"))
    assert api.get(ME).status_code == 401


@pytest.mark.processes
def test_first_releases_tokens_and_links_open_what_they_were_made_for(old):
    assert [holder(old[each]).get(ME).json["name"] for each in ("api", "login")] == ["Ben", "Ben"]
    assert [holder(old["metrics"]).get(path).status_code for path in ("/metrics", ME)] == [200, 401]
    assert client().get(f"/download?token={old['download']}").status_code == 200
    assert client().post(f"/unsubscribe?token={old['unsubscribe']}").status_code == 200
    assert (wants_reminders(1), wants_reminders(2)) == (True, False)

    login = holder(old["login"])
    assert (login.post("/api/v1/auth/logout").status_code, login.get(ME).status_code) == (204, 401)
    assert reset(old["reset"]).status_code == 200


@pytest.mark.processes
def test_first_releases_tokens_and_links_open_no_later_row_with_their_id(old, taskflow):
    restore(tokens=0, exports=0)
    for name in ("ana", "ben"):
        taskflow("tokens:create", f"{name}@example.com")
    assert [holder(old[each]).get(ME).status_code for each in ("metrics", "api")] == [401, 401]
    assert holder(old["login"]).post("/api/v1/exports").json["id"] == 1
    assert client().get(f"/download?token={old['download']}").status_code == 404

    restore(tokens=0, exports=0, users=1)
    assert person("Cleo").id == 2
    assert client().post(f"/unsubscribe?token={old['unsubscribe']}").status_code == 401


@pytest.mark.processes
def test_first_releases_token_and_link_open_no_other_row_of_that_release(old):
    with transaction() as db:
        db.execute(text("UPDATE tokens SET user_id = 2, scope = 'api' WHERE id = 1"))
        db.get_one(Export, 1).created_at += timedelta(hours=1)
    assert holder(old["metrics"]).get(ME).status_code == 401
    assert client().get(f"/download?token={old['download']}").status_code == 404


@pytest.mark.processes
def test_new_address_ends_the_first_releases_logins_and_links(old):
    change = {"email": "new@example.com", "current_password": PASSWORD}
    assert holder(old["login"]).patch(ME, json=change).status_code == 200
    assert [holder(old[each]).get(ME).status_code for each in ("login", "api")] == [401, 200]
    assert {client().get(f"/{each}?token={old[each]}").status_code for each in ("download", "unsubscribe")} == {401}
    assert reset(old["reset"]).status_code == 422
