import json
from datetime import timedelta
from unittest.mock import ANY

import pytest

from taskflow import clock
from tests.support.people import client, person, task

TASKS = "/api/v1/tasks"


def test_task_is_created_changed_and_deleted(database):
    ana, ben = person(), person("Ben")
    api = client(ana)
    made = api.post(TASKS, json={"title": "Call", "assigned_to": ben.id, "due_at": "2099-01-15T10:00+01:00"})
    assert made.status_code == 201
    assert made.json == made.json | {"due_at": "2099-01-15 09:00:00", "status": "todo", "created_by": ana.id}

    path = f"{TASKS}/{made.json['id']}"
    assert client(ben).patch(path, json={"status": " In Progress", "title": "Call"}).json["status"] == "in_progress"
    assert client(ben).patch(path, json={"title": "Mine"}).status_code == 403
    assert client(ben).delete(path).status_code == 403
    api.patch(path, json={"assigned_to": None})
    assert api.get(path).json == made.json | {"status": "in_progress", "assigned_to": None, "updated_at": ANY}
    assert (api.delete(path).status_code, api.get(path).status_code) == (204, 404)


def test_overdue_task_can_be_saved_with_its_due_time_unchanged():
    ana = person()
    api, path = client(ana), f"{TASKS}/{task(ana, hours=-5).id}"
    assert api.patch(path, json={"due_at": api.get(path).json["due_at"], "status": "done"}).status_code == 200


def test_pages_and_filters_show_only_what_the_caller_may_see(database):
    ana, ben, root = person(), person("Ben"), person("Root", admin=True)
    people = [(ana, None), (ben, ana), (ben, ben), (ana, ana), (ben, None), (ana, ben), (ben, ana)]
    for hours, (creator, assignee) in enumerate(people, 1):
        task(creator, to=assignee, hours=hours, status="done" if hours == 4 else "todo")

    def pages(user, **query):
        found, cursor = [], ""
        while cursor is not None:
            page = client(user).get(TASKS, query_string=query | {"cursor": cursor}).json
            found.append([each["id"] for each in page["data"]])
            cursor = page["next"]
        return found

    assert pages(ana, limit=2) == [[1, 2], [4, 6], [7]]
    assert pages(root, limit=7) == [[1, 2, 3, 4, 5, 6, 7]]
    assert pages(ana, assigned_to=ana.id, status="todo") == [[2, 7]]
    after, before = (clock.iso(clock.now() + timedelta(hours=hours)) for hours in (1.5, 5.5))
    assert pages(ana, due_after=after, due_before=before) == [[2, 4]]


BAD_BODIES = [
    ('{"title": ', 400, "not valid JSON"),
    (b'{"title": "\xff"}', 400, "not valid JSON"),
    ("[]", 422, "JSON object"),
    ("", 422, "title: It is required"),
    ('{"title": 5}', 422, "title"),
    ('{"title": " "}', 422, "blank"),
    ('{"title": "a", "titel": "b"}', 422, "titel"),
    (r'{"title": "a\u0000"}', 422, "NUL"),
    (r'{"title": "a", "description": "\ud800"}', 422, "surrogate"),
    (r'{"title": "a", "\ud800": 1}', 422, "unicode"),
    (r'{"title": "a", "status": "\ud800"}', 422, "status"),
    (r'{"title": "a", "due_at": "\ud800"}', 422, "due_at"),
    (json.dumps({"title": "a" * 1001}), 422, "1000"),
    (json.dumps({"title": "a", "description": "😀" * 16_001}), 422, "32,000"),
    ('{"title": "a", "status": "later"}', 422, "in_progress"),
    ('{"title": "a", "due_at": "2020-01-01 00:00:00"}', 422, "future"),
    ('{"title": "a", "due_at": "01/02/2099"}', 422, "year first"),
    ('{"title": "a", "due_at": "2099-02-30 10:00"}', 422, "does not exist"),
    ('{"title": "a", "due_at": 4102444800}', 422, "due_at"),
    ('{"title": "a", "assigned_to": 999}', 422, "No active user"),
    ('{"title": "a", "assigned_to": true}', 422, "assigned_to"),
    *[(f'{{"title": "a", "assigned_to": {huge}}}', 422, "assigned_to") for huge in (2**63, "9" * 5000, "1e999", "NaN")],
    *[('{"title": ' + "[" * depth + "]" * depth + "}", 422, "nested") for depth in (20, 100_000)],
    (json.dumps({"title": "a" * 1_000_000}), 413, "1,000,000 bytes"),
]


def test_bad_body_gets_a_4xx_that_names_the_cause(database):
    api = client(person())
    for body, status, cause in BAD_BODIES:
        reply = api.post(TASKS, data=body, content_type="application/json")
        assert (reply.status_code, cause in reply.json["error"]) == (status, True), (body[:60], reply.json)
        assert set(reply.json) == ({"error", "fields"} if status == 422 else {"error"})
    assert api.get(TASKS).json["data"] == []


def test_bad_address_gets_a_4xx(database):
    api = client(person())
    for query in (
        "limit=0",
        "limit=1001",
        "cursor=x",
        f"cursor={2**63}",
        "status=%00",
        "due_after=soon",
        "stauts=done",
    ):
        assert list(api.get(f"{TASKS}?{query}").json["fields"]) == [query.partition("=")[0]]
    assert api.get(f"{TASKS}/{2**63}").status_code == 404
    assert (api.put(TASKS).status_code, "POST" in api.put(TASKS).headers["Allow"]) == (405, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_body_as_windows_saves_it_and_curl_sends_it(encoding):
    body = '{\r\n "title": "Größe"\r\n}\r\n'.encode(encoding)
    reply = client(person()).post(TASKS, data=body, content_type="application/x-www-form-urlencoded")
    assert reply.json["title"] == "Größe"


def test_fields_that_would_be_ignored_are_refused():
    ana = client(person())
    twice, misplaced = ana.get(f"{TASKS}?status=todo&status=done"), ana.post("/api/v1/exports?status=done")
    assert (twice.status_code, list(twice.json["fields"])) == (422, ["status"])
    assert (misplaced.status_code, list(misplaced.json["fields"])) == (422, ["query"])
    assert ana.get("/api/v1/exports").json["data"] == []


def test_maintenance_closes_the_api_but_not_the_operators_routes(taskflow):
    admin = client(person(admin=True))
    taskflow("down")
    for closed in (admin.get(TASKS), client().post("/api/v1/auth/login")):
        assert (closed.status_code, closed.headers["Retry-After"]) == (503, "60")
    assert {admin.get(path).status_code for path in ("/healthz", "/readyz", "/ops", "/metrics")} == {200}
    taskflow("up")
    assert admin.get(TASKS).status_code == 200
