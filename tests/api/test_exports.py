from concurrent.futures import ThreadPoolExecutor

from api.app import create_app
from shared.storage import storage
from tests.support.ledger import all_runs, work_off
from tests.support.people import client, person, task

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
