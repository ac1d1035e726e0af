import io
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import openpyxl
import pytest
import time_machine

from api.app import create_app
from shared.mail.sending import outbox
from shared.migrations import migrate
from shared.storage import storage
from shared.users.tables import User
from taskflow import clock
from taskflow.database import reading
from tests.support.ledger import all_runs, work_off
from tests.support.mail_server import text_of
from tests.support.people import client, person, task
from tests.support.release import on_first_release

EXPORTS = "/api/v1/exports"


def at_once(user, count, **options):
    app = create_app()
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(lambda _: client(user, app).post(EXPORTS, **options), range(count)))


def test_export_is_asked_for_downloaded_resumed_and_deleted(database, either_storage):
    ana = person()
    task(ana, "Open")
    task(ana, "Closed", status="done")
    api = client(ana)
    accepted = api.post(EXPORTS, json={"format": "JSONL", "status": "todo"})
    assert (accepted.status_code, accepted.json) == (202, {"id": 1, "user_id": ana.id, "status": "pending"})
    path = accepted.headers["Location"]
    early = api.get(f"{path}/download")
    assert (early.status_code, early.json, early.headers["Retry-After"]) == (
        409,
        {"error": "The export is not ready yet."},
        "2",
    )

    work_off()
    shown, whole = api.get(path).json, api.get(f"{path}/download")
    assert shown == shown | {"status": "done", "rows": 1, "progress": 100, "error": None}
    assert (b"Open" in whole.data, whole.content_length) == (True, len(whole.data))
    assert whole.headers["Content-Disposition"] == 'attachment; filename="tasks-1.jsonl"'

    size, etag = len(whole.data), whole.headers["ETag"]
    for headers, status, data in [
        ({"Range": "bytes=10-", "If-Range": etag}, 206, whole.data[10:]),
        ({"Range": "bytes=2-4"}, 206, whole.data[2:5]),
        ({"Range": "bytes=-5"}, 206, whole.data[-5:]),
        ({"Range": "bytes=-9999"}, 206, whole.data),
        ({"Range": "bytes=10-", "If-Range": '"other"'}, 200, whole.data),
        ({"Range": "nonsense"}, 200, whole.data),
    ]:
        part = api.get(f"{path}/download", headers=headers)
        assert (part.status_code, part.data) == (status, data), headers
    beyond = api.get(f"{path}/download", headers={"Range": f"bytes={size}-"})
    assert (beyond.status_code, beyond.headers["Content-Range"]) == (416, f"bytes */{size}")

    assert (api.delete(path).status_code, api.get(path).status_code) == (204, 404)
    assert list(storage().names("exports")) == []


def test_download_says_when_the_file_is_gone(either_storage):
    api = client(person())
    api.post(EXPORTS)
    work_off()
    storage().delete(next(storage().names("exports")))
    gone = api.get(f"{EXPORTS}/1/download")
    assert (gone.status_code, "file is gone" in gone.json["error"]) == (410, True)


def test_idempotency_key_gives_one_export_under_concurrent_requests(database):
    ana, key = person(), {"Idempotency-Key": "abc"}
    assert {(each.status_code, each.json["id"]) for each in at_once(ana, 16, headers=key)} == {(202, 1)}
    assert len(all_runs()) == 1
    assert client(ana).post(EXPORTS, headers=key, json={"format": "xlsx"}).status_code == 422
    assert client(person("Ben")).post(EXPORTS, headers=key).json["id"] == 2


def test_limit_on_pending_exports_holds_under_concurrent_requests(database):
    ana = person()
    replies = at_once(ana, 30)
    assert sorted(each.status_code for each in replies) == [202] * 20 + [429] * 10
    assert all("Retry-After" in each.headers for each in replies if each.status_code == 429)
    client(ana).delete(f"{EXPORTS}/1")
    assert client(ana).post(EXPORTS).status_code == 202


def test_export_takes_a_lists_filters_and_a_layout_and_mails_when_asked(database):
    ana = person(timezone="America/Los_Angeles")
    task(ana, "Budget; late", to=ana, due_at=clock.parse_instant("2040-02-01 07:59:59"))
    task(ana, "Budget, next day", to=ana, due_at=clock.parse_instant("2040-02-01 08:00:00"))
    task(ana, "Other", to=ana, hours=1)
    task(ana, "Budget, nobody's", hours=1)
    filters = {"q": "budget", "status": "todo,done", "assigned_to": "me", "overdue": False, "due_before": "2040-01-31"}
    layout = {"columns": ["title", "due_at"], "separator": ";", "timezone": "America/Los_Angeles", "notify": True}
    api, key = client(ana), {"Idempotency-Key": "abc"}
    api.post(EXPORTS, json=filters | layout | {"status": ["Done", "todo"]}, headers=key)
    work_off()

    shown = api.get(f"{EXPORTS}/1").json
    assert shown == shown | layout | {"filters": filters}
    [mail] = outbox
    assert "with 1 row. Its times are in America/Los_Angeles." in text_of(mail)
    file = client().get(re.search(r"/download\S+", text_of(mail))[0])
    assert file.text == '\ufefftitle;due_at\n"Budget; late";2040-01-31 23:59:59\n'
    assert api.post(EXPORTS, json=filters | layout, headers=key).json["id"] == 1
    assert api.post(EXPORTS, json=filters | layout | {"separator": ","}, headers=key).status_code == 422


def test_spreadsheets_are_in_their_owners_zone_unless_another_is_asked_for():
    api, key = client(person(timezone="America/New_York")), {"Idempotency-Key": "abc"}
    api.post("/api/v1/tasks", json={"title": "Tax", "due_at": "2040-01-15"})
    api.post(EXPORTS, headers=key)
    for body in ({"format": "xlsx"}, {"format": "jsonl"}, {"timezone": "UTC"}):
        api.post(EXPORTS, json=body)
    api.patch("/api/v1/me", json={"timezone": "Asia/Tokyo"})
    work_off()

    default, xlsx, jsonl, in_utc = (api.get(f"{EXPORTS}/{each}/download") for each in range(1, 5))
    assert "2040-01-15 23:59:59" in default.text
    assert str(openpyxl.load_workbook(io.BytesIO(xlsx.data)).active["G2"].value) == "2040-01-15 23:59:59"
    assert all("2040-01-16 04:59:59" in each.text for each in (jsonl, in_utc))
    assert [each["timezone"] for each in api.get(EXPORTS).json["data"]] == ["UTC"] * 2 + ["America/New_York"] * 2
    assert api.post(EXPORTS, headers=key).json["id"] == 1
    assert api.post(EXPORTS, headers=key, json={"timezone": "UTC"}).status_code == 422


def test_layout_that_cannot_be_made_is_refused_with_the_cause():
    api = client(person())
    for body, cause in [
        ({"columns": ["id", "password"]}, "'password' is none of them"),
        ({"columns": []}, "one or more"),
        ({"columns": [["id"]]}, "one or more"),
        ({"columns": ["id", "ID"]}, "only once"),
        ({"separator": "'"}, "a comma, a semicolon or a tab"),
        ({"separator": ";", "format": "xlsx"}, "Only csv"),
        ({"timezone": "Berlin time"}, "not a time zone"),
    ]:
        reply = api.post(EXPORTS, json=body)
        assert (reply.status_code, cause in reply.json["error"]) == (422, True), reply.json


def test_link_that_no_longer_works_says_what_to_do_next():
    api = client(person())
    api.post(EXPORTS, json={"notify": True})
    work_off()
    link, browser = re.search(r"/download\S+", text_of(outbox[0]))[0], {"Accept": "text/html"}
    with time_machine.travel(clock.now() + timedelta(days=3)):
        expired = client().get(link, headers=browser)
    cut_short = client().get(link[:-9], headers=browser)
    api.delete(f"{EXPORTS}/1")
    for page, cause in [
        (expired, "expired"),
        (cut_short, "not valid"),
        (client().get(link, headers=browser), "deleted"),
    ]:
        assert (cause in page.text, "ask for a new export" in page.text.lower()) == (True, True), page.text
        assert 'href="/docs#/Exports"' in page.text
    assert "download it from your list" in expired.text


def test_dashboard_says_what_a_pending_export_waits_for(taskflow):
    root = client(person(admin=True))
    root.post(EXPORTS)
    assert "Waits because no worker serves the queue exports." in root.get("/ops/exports").text
    taskflow("queue:pause", "exports")
    page = root.get("/ops/exports").text
    assert ("the queue exports is paused" in page, "0%" in page) == (True, False)


@pytest.mark.processes
def test_export_that_the_first_release_queued_keeps_its_filters_and_its_key(empty_database):
    body = {"status": "todo", "assigned_to": 1, "due_before": "2040-01-31 12:00"}
    on_first_release(f"""
        from tests.support.people import client, person, task
        ana = person()
        for status in ("todo", "done"):
            task(ana, status, to=ana, hours=1, status=status)
        client(ana).post("{EXPORTS}", json={body}, headers={{"Idempotency-Key": "abc"}})
    """)
    migrate()
    work_off()
    with reading() as db:
        api = client(db.get_one(User, 1))
    assert api.post(EXPORTS, json=body, headers={"Idempotency-Key": "abc"}).json["id"] == 1
    assert [line[:12] for line in api.get(f"{EXPORTS}/1/download").text.splitlines()[1:]] == ["1,todo,,todo"]
    old = api.get("/api/v1/tasks/1").json
    assert (old["updated_at"], api.get(f"{EXPORTS}/1").json["timezone"]) == (old["created_at"], "UTC")
