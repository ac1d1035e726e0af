import re
from datetime import timedelta

import pytest

from shared.mail.sending import outbox
from shared.migrations import migrate
from shared.users.accounts import user_by_email
from taskflow.database import reading
from tests.support.ledger import work_off
from tests.support.mail_server import text_of
from tests.support.people import client, person, task
from tests.support.release import on_first_release
from workers.jobs import export as export_job

EXPORTS = "/api/v1/exports"
#: Each of them has an export in each format. Only Ana is still an admin, and only Ben never was one.
FIRST_RELEASE = """
    from shared.database import transaction
    from shared.tasks.tables import Task
    from shared.users.accounts import UserChanges, update_user
    from tests.support.ledger import work_off
    from tests.support.people import client, person, task

    root, ana, ben = person("Root", admin=True), person(admin=True), person("Ben")
    cleo = person("Cleo", admin=True)
    task(root, "Root's own")
    deleted, reassigned = task(ben, 'Two\\nlines, "quoted"'), task(root, to=ben)
    task(cleo, to=ben)
    for user in (ana, ben, cleo):
        for kind in ("csv", "xlsx", "jsonl"):
            client(user).post("/api/v1/exports", json={"format": kind})
    work_off()
    with transaction() as db:
        update_user(db, cleo.id, UserChanges(admin=False))
        db.delete(db.get(Task, deleted.id))
        db.get(Task, reassigned.id).assigned_to = None
"""


@pytest.fixture
def admin(database, monkeypatch):
    """An admin who gets a mail about each export."""
    monkeypatch.setattr(export_job, "LONG", timedelta(seconds=-1))
    task(person("Root", admin=True), "Root's own")
    return client(person(admin=True))


def downloads(name):
    with reading() as db:
        api = client(user_by_email(db, f"{name}@example.com"))
    return [api.get(f"{EXPORTS}/{each['id']}/download").status_code for each in api.get(EXPORTS).json["data"]]


def test_export_of_all_tasks_is_withheld_once_its_owner_is_demoted(admin, taskflow):
    admin.post(EXPORTS)
    work_off()
    link = re.search(r"/download\?token=\S+", text_of(outbox[0]))[0]
    assert b"Root's own" in client().get(link).data

    taskflow("users:update", "ana@example.com", "--no-admin")
    for reply in (admin.get(f"{EXPORTS}/1/download"), client().get(link, headers={"Range": "bytes=0-"})):
        assert (reply.status_code, "no longer an admin" in reply.json["error"]) == (410, True)


def test_demotion_during_the_build_withholds_the_file_and_the_mail_says_so(admin, monkeypatch):
    write_file = export_job.write_file

    def demoted_meanwhile(*arguments):
        with reading() as db:
            root = client(user_by_email(db, "root@example.com"))
        assert root.patch("/api/v1/users/2", json={"admin": False}).status_code == 200
        return write_file(*arguments)

    monkeypatch.setattr(export_job, "write_file", demoted_meanwhile)
    admin.post(EXPORTS)
    work_off()
    assert downloads("ana") == [410]
    assert ("no longer an admin" in text_of(outbox[0]), "token=" in text_of(outbox[0])) == (True, False)


def test_demotion_before_the_build_gives_a_members_export(admin, taskflow):
    admin.post(EXPORTS)
    taskflow("users:update", "ana@example.com", "--no-admin")
    work_off()
    reply = admin.get(f"{EXPORTS}/1/download")
    assert (reply.status_code, b"Root's own" in reply.data) == (200, False)


@pytest.mark.processes
def test_first_releases_exports_are_withheld_from_demoted_admins_only(empty_database, taskflow):
    on_first_release(FIRST_RELEASE)
    migrate()
    assert [downloads(name) for name in ("ana", "ben", "cleo")] == [[200] * 3, [200] * 3, [410] * 3]
    taskflow("users:update", "ana@example.com", "--no-admin")
    assert [downloads(name) for name in ("ana", "ben", "cleo")] == [[410] * 3, [200] * 3, [410] * 3]
