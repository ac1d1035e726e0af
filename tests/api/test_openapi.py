import pytest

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


def test_every_patch_example_works_and_changes_only_what_it_names():
    root = person(admin=True)
    api = client(root)
    task(root, "Keep me", hours=1)
    api.patch("/api/v1/me", json={"reminders": False})
    paths = api.get("/openapi.json").json["paths"]

    def example(path, method):
        return paths[path][method]["requestBody"]["content"]["application/json"]["example"]

    for path in ("/api/v1/tasks", "/api/v1/exports", "/api/v1/export-schedules"):
        assert api.post(path, json=example(path, "post")).status_code in (201, 202)
    for path in ("/api/v1/auth/register", "/api/v1/users"):
        assert list(api.post(path, json=example(path, "post")).json["fields"]) == ["password"]
    for path in (path for path in paths if "patch" in paths[path]):
        url, change = path.replace("{id}", "1"), example(path, "patch")
        before, after = api.patch(url, json={}).json, api.patch(url, json=change).json
        assert after | {"updated_at": None} == before | change | {"updated_at": None}
        assert change.keys() <= {"status", "overdue_reminders", "paused"}
        assert after.get("reminders") in (None, False)  # whoever has unsubscribed stays so
