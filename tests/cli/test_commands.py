import json
import re
from datetime import timedelta
from pathlib import Path

import pytest
import time_machine
from click import termui

from shared.settings import settings
from taskflow import clock, job
from taskflow.hosting.keys import generate_key
from tests.support.jobs import fail
from tests.support.ledger import all_runs, run, work_off
from tests.support.people import PASSWORD, client, person
from tests.support.site import configure
from tests.support.waiting import free_port

INSTANT = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ"


@pytest.mark.parametrize(
    "listing", ["jobs:list", "runs:list", "queue:status", "queue:failed", "schedule:list", "tokens:list"]
)
def test_listing_is_a_table_or_one_json_array(database, taskflow, listing):
    person()
    taskflow("tokens:create", "ana@example.com")
    fail.dispatch()
    work_off()
    rows = json.loads(taskflow(listing, "--json"))
    assert len(taskflow(listing).splitlines()) == len(rows) + 2 > 2


def test_schedule_list_shows_the_built_in_entries(taskflow):
    pruning, *rows = json.loads(taskflow("schedule:list", "--json"))
    assert pruning["name"] == "history:prune"
    assert [(row["name"], row["cron"], row["timezone"], row["paused"]) for row in rows[:3]] == [
        ("tasks:remind", "0 9 * * *", "UTC", False),
        ("exports:prune", "0 0 * * *", "UTC", False),
        ("exports:detect-stuck", "*/5 * * * *", "UTC", False),
    ]
    assert re.fullmatch(INSTANT, rows[0]["next_due"])
    assert rows[0]["next_due"].endswith("T09:00:00Z")


def test_job_as_a_command_runs_once_here_and_is_recorded(taskflow):
    printed = taskflow("test:fail", "--message", "oops", code=1)
    assert printed == "about to fail with oops\nError: Run 1 failed. ValueError: oops\n"
    [row] = json.loads(taskflow("runs:list", "--json", "--job", "test:fail", "--state", "FAILED"))
    assert row.keys() >= {"id", "job", "queue", "state", "attempt", "schedule", "slot", "reason", "started_at"}
    assert re.fullmatch(INSTANT, row["finished_at"])
    assert "raise ValueError(message)" in taskflow("runs:show", 1)


def test_enqueue_takes_the_jobs_flags_and_its_own(taskflow):
    queued = run(int(taskflow("enqueue", "tasks:remind", "--hours", 4, "--queue", "slow", "--delay", 30)))
    assert (queued.queue, (queued.run_at - queued.created_at).seconds) == ("slow", 30)
    assert [row["id"] for row in json.loads(taskflow("runs:list", "--queue", " Slow", "--json"))] == [queued.id]


def test_retry_and_forget_go_past_an_id_that_is_refused(taskflow):
    ids = [fail.dispatch() for _ in range(3)]
    work_off()
    assert taskflow("queue:retry", 99, ids[0], code=1).splitlines()[0] == "Retried 1 run."
    assert taskflow("queue:forget", "ALL") == "Forgot 2 runs.\n"
    assert [each.state for each in all_runs()] == ["queued"]


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("tasks:remnid", 2, "Did you mean tasks:remind?"),
        ("queue:stats", 2, "Did you mean queue:status?"),
        ("tasks:remind --hours soon", 2, "hours"),
        ("exports:prune --days -1", 2, "days"),
        ("users:welcome", 2, "USER_ID"),
        ("enqueue tasks:remind --nope", 2, "--nope"),
        ("enqueue tasks:remind --delay -1", 2, "delay"),
        ("queue:retry first", 2, "first"),
        ("runs:show 7", 1, "no run 7"),
        ("users:create nobody --name N --password long-enough", 2, "mail address"),
        ("users:update a@example.com --admin", 1, "No user"),
        ("schedule:pause tasks:remnid", 2, "Did you mean 'tasks:remind'?"),
        ("schedule:add x --job tasks:remind --cron nonsense", 2, "five fields"),
        ("schedule:why tasks:remind --at noon", 2, "not a time"),
        ("make:job migrate", 1, "exists already"),
        ("make:job ../x", 2, "name"),
        ("health worker", 1, "No worker"),
    ],
)
def test_error_is_one_line_with_its_cause(taskflow, line, code, cause):
    [printed] = taskflow(*line.split(), code=code).splitlines()
    assert printed.startswith("Error: ")
    assert cause in printed


def test_database_trouble_is_one_line_too(taskflow):
    configure(DATABASE_URL="sqlite:///empty.db")
    assert taskflow("runs:list", code=1).endswith("Run `taskflow migrate`.\n")
    configure(DATABASE_URL=f"postgres://me:hunter2@127.0.0.1:{free_port()}/x")
    [printed] = taskflow("runs:list", code=1).splitlines()
    assert ("refused" in printed, "hunter2" in printed) == (True, False)


def test_some_commands_need_no_settings(taskflow):
    configure(APP_KEY=None, APP_ENV=None)
    assert "schedule:why" in taskflow("--help")
    arguments = ["30 2 * * *", "--timezone", "America/New_York", "--after", "2027-03-13T12:00Z", "--count", 2, "--json"]
    assert json.loads(taskflow("schedule:next", *arguments)) == ["2027-03-14T07:00:00Z", "2027-03-15T06:30:00Z"]
    assert "minute field" in taskflow("schedule:next", "61 * * * *", code=2)
    configure(APP_KEY=taskflow("key:generate"), APP_ENV="local")
    assert taskflow("schedule:next", "tasks:remind", "--after", "2027-01-01", "--count", 1).startswith(
        "2027-01-01T09:00"
    )


def test_deployment_refuses_demo_data_and_dropping_without_force(taskflow):
    needed = {"APP_URL": "https://example.com", "STORAGE_URL": "files", "MAIL_FROM": "a@example.com"}
    configure(APP_ENV="staging", DATABASE_URL="sqlite:///storage/taskflow.db", **needed)
    for command in ("db:seed", "migrate:fresh"):
        assert "--force" in taskflow(command, code=1)
    assert "Set it to local" in taskflow("dev", code=1)
    configure(APP_ENV=None)
    assert "may be production" in taskflow("dev", code=1)
    assert not Path(".env").exists()
    assert taskflow("db:seed", "--force", "--users", 2, "--tasks", 1) == "Added 2 users and 1 task.\n"


def test_users_create_asks_for_a_password(taskflow, monkeypatch):
    monkeypatch.setattr(termui, "hidden_prompt_func", lambda _prompt: PASSWORD)
    taskflow("users:create", "Root@Example.com", "--name", "Root", "--admin")
    reply = client().post("/api/v1/auth/login", json={"email": "root@example.com", "password": PASSWORD})
    assert reply.json["user"]["admin"] is True


def test_doctor_names_each_fault_and_its_fix(database, taskflow):
    def problems():
        results = json.loads(taskflow("doctor", "--json", code=1))
        assert all(each["fix"] for each in results if each["problem"])
        return [(each["check"], each["problem"]) for each in results if each["problem"]]

    changing = job("changing")(lambda days: None)
    changing.dispatch(1)
    job("vanishing")(lambda: None).dispatch()
    del changing.broker.actors["changing"], changing.broker.actors["vanishing"]
    job("changing")(lambda weeks: None)
    configure(APP_KEY=generate_key(), APP_PREVIOUS_KEYS=(old := settings().app_key))
    fail.dispatch()
    Path("file").touch()
    configure(APP_KEY=old, STORAGE_URL="file", MAIL_URL=f"smtp://127.0.0.1:{free_port()}")
    configure(REDIS_URL=f"redis://127.0.0.1:{free_port()}")

    found = problems()
    assert [check for check, _ in found] == ["broker", "workers", "beats", *["stored runs"] * 3, "storage", "smtp"]
    for (_, problem), cause in zip(found[3:6], ["no argument named days", "no job is named", "no key"], strict=True):
        assert cause in problem
    configure(DATABASE_URL="sqlite:///empty.db")
    assert problems()[0][1].startswith("Migrations are pending: 0001 Create the tables")
    configure(PORT="x")
    assert [check for check, _ in problems()] == ["settings"]


def test_doctor_notices_clock_skew(postgres, taskflow):
    with time_machine.travel(clock.now() + timedelta(seconds=30)):
        assert re.search(r"problem +clock: .* 30 s apart", taskflow("doctor", code=1))


def test_doctor_names_an_env_file_that_others_can_read(taskflow):
    Path(".env").touch()
    for mode, named in ((0o644, True), (0o600, False)):
        Path(".env").chmod(mode)
        assert ("chmod 600 .env" in taskflow("doctor", code=1)) == named
