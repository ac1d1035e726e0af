import re

import pytest

from shared.mail.sending import outbox
from tests.support.ledger import work_off
from tests.support.mail_server import text_of
from tests.support.people import bearer, client, person, task


@pytest.mark.slow
def test_schemathesis_finds_no_500_and_no_reply_outside_the_document(deployed):
    api, root = deployed.web("--workers", 1), person(admin=True)
    person("Ben")
    task(root)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = ["schemathesis", "run", f"{api.base_url}/openapi.json", "--checks", checks, "--seed", 1, "--no-color"]
    command += ["--max-examples", 6, "--generation-database", "none", "--phases", "coverage,fuzzing"]
    command += ["--mode", "all"]
    changes_a_user = ["--include-method", "PATCH", "--exclude-path-regex", "tasks|export"]
    logs_out = ["--include-path", "/api/v1/auth/logout"]
    # Those routes go apart, since they can end the token.
    for only in (["--exclude-name-regex", "PATCH /api/v1/(me|users)|logout"], logs_out, changes_a_user):
        result = deployed.run(*command, *only, "--header", f"Authorization: {bearer(root)['Authorization']}")
        assert result.returncode == 0, result.stdout + result.stderr
        assert "generated" in result.stdout


def operations_of(spec):
    return [(method, path, each) for path, methods in spec["paths"].items() for method, each in methods.items()]


def test_every_parameter_and_every_field_of_a_body_has_a_description():
    spec = client().get("/openapi.json").json
    described = {}
    for method, path, operation in operations_of(spec):
        described |= {(method, path, each["name"]): each for each in operation.get("parameters", ())}
        for name in re.findall(r"schemas/([\w.]+)", str(operation.get("requestBody"))):
            described |= {(name, key): it for key, it in spec["components"]["schemas"][name]["properties"].items()}
    assert {("get", "/api/v1/tasks/{id}", "id"), ("NewTask", "remind_at")} <= described.keys()
    assert [name for name, each in described.items() if not each.get("description")] == []


def test_every_operation_works_as_the_page_sends_it_from_top_to_bottom():
    api = client(person("Root", admin=True))
    operations = operations_of(api.get("/openapi.json").json)
    made = {}
    # But those that take something away come last.
    for method, path, operation in sorted(operations, key=lambda it: 2 * ("logout" in it[1]) + (it[0] == "delete")):
        body = (
            operation["requestBody"]["content"]["application/json"]["example"] if "requestBody" in operation else None
        )
        if path.endswith("reset-password"):  # no example can hold what only the mail has
            body["token"] = re.search(r"token=(\S+)", text_of(outbox[-1]))[1]
        filled = [each for each in operation.get("parameters", ()) if each["in"] == "query"]
        query = {each["name"]: each["schema"]["default"] for each in filled if "default" in each["schema"]}
        row = made.get(path.partition("/{")[0])
        reply = api.open(path.format(id=row, name="go"), method=method, json=body, query_string=query)
        assert 200 <= reply.status_code < 300, (method, path, reply.json)
        if method == "post" and reply.data:
            made[path] = reply.json.get("id")
        work_off()


def test_no_two_readers_see_the_same_example_password():
    api = client()
    first, second = (set(re.findall(r'"password": ?"([^"]+)', api.get("/openapi.json").text)) for _ in range(2))
    assert (len(first), first & second) == (2, set())


def test_every_patch_example_changes_only_what_it_names():
    root = person(admin=True)
    api = client(root)
    task(root, "Keep me", hours=1)
    api.patch("/api/v1/me", json={"reminders": False})
    paths = api.get("/openapi.json").json["paths"]

    def example(path, method):
        return paths[path][method]["requestBody"]["content"]["application/json"]["example"]

    api.post("/api/v1/export-schedules", json={"cron": "@daily", "paused": True})
    for path in (path for path in paths if "patch" in paths[path]):
        url, change = path.replace("{id}", "1"), example(path, "patch")
        before, after = api.patch(url, json={}).json, api.patch(url, json=change).json
        assert after | {"updated_at": None} == before | change | {"updated_at": None}
        assert change.keys() <= {"status", "overdue_reminders", "paused"}
        assert after.get("reminders") in (None, False)  # whoever has unsubscribed stays so
