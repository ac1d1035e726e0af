"""What version 0.2.0 stored of runs, pauses, exports and reminders."""

from datetime import timedelta

import pytest
import time_machine

from shared.mail.sending import outbox
from shared.migrations import migrate
from taskflow import clock, job
from taskflow.schedule import operations
from tests.support.ledger import all_runs, work_off
from tests.support.mail_server import text_of
from tests.support.people import holder
from tests.support.release import on_second_release
from workers.jobs.remind import remind_at

STORED = """
import json
from shared.users.tables import User
from shared.users.tokens import create_token, unsubscribe_token
from taskflow import job
from taskflow.database import transaction
from taskflow.schedule import operations
from tests.support.ledger import work_off
from tests.support.people import client, holder, person, task
from workers.jobs.remind import remind_at

ana = person(admin=True, timezone="Asia/Tokyo")
with transaction() as db:
    db.get_one(User, ana.id).reminder_time = "08:00"
    tokens = {scope: create_token(db, ana, scope)[1] for scope in ("api", "runs")}
task(ana, "Old", to=ana, hours=-99)
task(ana, "Told", to=ana, hours=1)
remind_at.dispatch("08:00", "Asia/Tokyo")
work_off()
task(ana, "Between", to=ana, hours=2)

api, key = holder(tokens["api"]), {"Idempotency-Key": "k"}
for paused in (True, False, False):
    api.post("/api/v1/export-schedules", json={"cron": "@yearly", "paused": paused})
operations.pause("export-schedule:2")
api.post("/api/v1/exports", headers=key)
job("open")(lambda: None)
started = holder(tokens["runs"]).post("/api/v1/runs", json={"job": "open"}, headers=key)
print(json.dumps(tokens | {"run": started.location, "link": unsubscribe_token(ana)}))
"""


@pytest.mark.processes
def test_upgrade_shows_no_token_a_run_starts_no_paused_export_and_loses_no_task(empty_database):
    old = on_second_release(STORED)
    assert any("0009" in each for each in migrate())
    job("open", http=True)(lambda: None)
    api, program, key = holder(old["api"]), holder(old["runs"]), {"Idempotency-Key": "k"}

    assert (program.get(old["run"]).status_code, api.get(old["run"]).status_code) == (404, 200)
    repeated = program.post("/api/v1/runs", json={"job": "open"}, headers=key)
    assert (repeated.status_code, len(all_runs(job="open"))) == (422, 1)
    assert api.post("/api/v1/exports", headers=key).json["id"] == 1
    assert api.get("/api/v1/exports/1").json["timezone"] == "UTC"

    def paused_by():
        return [each["paused_by"] for each in api.get("/api/v1/export-schedules").json["data"]]

    assert paused_by() == ["operator", "operator", None]
    operations.resume("export-schedule:1")
    assert paused_by() == ["owner", "operator", None]
    assert api.patch("/api/v1/export-schedules/1", json={"paused": False}).json["paused"] is False

    with time_machine.travel(clock.now() + timedelta(days=1)):
        remind_at.dispatch("08:00", "Asia/Tokyo")
        work_off()
    [reminder] = [text_of(mail) for mail in outbox if "tasks" in mail["Subject"]]
    assert [title for title in ("Old", "Told", "Between") if f"- {title}," in reminder] == ["Between"]

    assert all_runs(job="tasks:gather-notices") == []
    assert "gets no more" in api.post(f"/unsubscribe?token={old['link']}").text
    assert [api.get("/api/v1/me").json[name] for name in ("reminders", "assignment_mail")] == [False, True]
    assert {(each["remind_at"], each["repeat"]) for each in api.get("/api/v1/tasks").json["data"]} == {(None, None)}
    assert api.patch("/api/v1/tasks/1", json={"repeat": "daily", "status": "done"}).json["next_id"] == 4
