"""Recurring exports, through the API, a beat and the jobs."""

import re

import pytest
import time_machine

from shared.mail.sending import outbox
from taskflow import clock
from taskflow.beat.planning import Beat
from taskflow.ledger.leases import BEAT, Lease
from taskflow.worker.inline import run_in_caller
from tests.support.ledger import all_runs, work_off
from tests.support.mail_server import text_of
from tests.support.people import client, person, task

SCHEDULES = "/api/v1/export-schedules"
ONE, ENTRY = f"{SCHEDULES}/1", "export-schedule:1"
MONDAYS = {"cron": "0 8 * * mon", "timezone": "Europe/Berlin", "status": "todo,in_progress", "columns": ["title"]}


@pytest.fixture
def at(no_entries):
    """Moves to a time and lets a beat plan. It starts on a Friday, nine days before Berlin's clocks go forward."""
    with time_machine.travel(clock.parse_instant("2027-03-19 12:00")) as traveller:

        def move(time):
            traveller.move_to(clock.parse_instant(time))
            Beat({}, Lease(BEAT)).tick()

        yield move


def mailed_titles():
    work_off()
    links = [re.search(r"/download\S+", text_of(mail)) for mail in outbox if "export" in mail["Subject"]]
    outbox.clear()
    return [client().get(link[0]).text.splitlines()[1:] for link in links]


def test_each_monday_mails_what_its_owner_may_see_then_until_they_are_deactivated(at, taskflow):
    root, ana = person("Root", admin=True), person(admin=True)
    for creator, title, status in [(root, "Root's", "todo"), (ana, "Hers", "in_progress"), (ana, "Over", "done")]:
        task(creator, title, status=status)
    assert client(ana).post(SCHEDULES, json=MONDAYS).json["next_due"] == "2027-03-22 07:00:00"

    at("2027-03-22 07:00:01")
    work_off()
    assert (outbox[0]["Subject"], "/export-schedules/1" in text_of(outbox[0])) == (
        "Your recurring export is ready",
        True,
    )
    assert mailed_titles() == [["Root's", "Hers"]]
    shown = client(ana).get(ONE).json
    assert (shown["last_export_id"], shown["next_due"]) == (1, "2027-03-29 06:00:00")

    taskflow("users:update", "ana@example.com", "--no-admin")
    at("2027-03-29 06:00:01")
    assert mailed_titles() == [["Hers"]]

    assert client(root).patch(f"/api/v1/users/{ana.id}", json={"active": False}).status_code == 200
    at("2027-04-05 06:00:01")
    assert (mailed_titles(), len(all_runs(job="exports:build"))) == ([], 2)
    assert "Its owner is deactivated." in taskflow("schedule:why", ENTRY, "--at", "2027-04-05 08:00")


def test_pause_change_and_deletion_reach_the_beat(at, taskflow):
    ana = person()
    task(ana, "Hers")
    client(ana).post(SCHEDULES, json=MONDAYS | {"paused": True})
    at("2027-03-22 07:00:01")
    assert (mailed_titles(), "paused" in taskflow("schedule:why", ENTRY, "--at", "2027-03-22 08:00")) == ([], True)

    client(ana).patch(ONE, json={"paused": False, "cron": "0 9 * * *"})
    at("2027-03-22 08:00:01")
    assert mailed_titles() == [["Hers"]]
    at("2027-03-23 08:00:01")
    assert client(ana).delete(ONE).status_code == 204
    at("2027-03-24 08:00:01")
    assert (mailed_titles(), all_runs(job="exports:recur")[-1].state) == ([], "skipped")
    assert [each["schedule_id"] for each in client(ana).get("/api/v1/exports").json["data"]] == [1]


def test_exports_do_not_pile_up_behind_one_that_waits(at):
    client(person()).post(SCHEDULES, json={"cron": "@hourly"})
    for hour in (13, 14):
        at(f"2027-03-19 {hour}:00:01")
        run_in_caller(all_runs(job="exports:recur")[-1].id)
    assert [each.reason for each in all_runs(state="skipped")] == ["Its last export, 1, is still pending."]


def test_schedule_is_changed_field_by_field_and_only_by_its_owner(database, taskflow):
    api, root = client(person(timezone="Asia/Tokyo")), client(person("Root", admin=True))
    made = api.post(SCHEDULES, json={"cron": " 0  8 1 * *", "assigned_to": "Me", "q": "tax", "separator": ";"})
    assert (made.status_code, made.headers["Location"]) == (201, ONE)
    assert made.json == made.json | {"timezone": "Asia/Tokyo", "notify": True, "paused": False, "entry": ENTRY}
    changed = api.patch(ONE, json={"format": "xlsx", "q": None, "paused": True}).json
    expected = {"format": "xlsx", "separator": ",", "filters": {"assigned_to": "me"}, "paused": True, "next_due": None}
    assert changed == made.json | expected | {"paused_by": "owner"}
    for refused in ({"cron": None}, {"cron": "* * * * *"}, {"separator": ";"}, {"timezone": ""}, {"owner": 2}):
        assert api.patch(ONE, json=refused).status_code == 422
    assert (api.patch(ONE, json={}).json, api.get(SCHEDULES).json["data"]) == (changed, [changed])
    assert {root.open(ONE, method=each).status_code for each in ("GET", "PATCH", "DELETE")} == {404}
    assert root.get(SCHEDULES).json["data"] == []

    assert api.patch(ONE, json={"paused": False}).json["next_due"] == made.json["next_due"]
    assert ENTRY in taskflow("schedule:list")
    api.delete(ONE)
    assert (ENTRY in taskflow("schedule:list"), api.get(ONE).status_code) == (False, 404)


@pytest.mark.parametrize("what", [[ENTRY], []])
def test_only_an_operator_ends_an_operators_pause(at, taskflow, what):
    ana = person()
    task(ana, "Hers")
    client(ana).post(SCHEDULES, json=MONDAYS)
    taskflow("schedule:pause", *what)
    refused = client(ana).patch(ONE, json={"paused": False, "q": "tax"})
    assert (refused.status_code, "only an operator can continue it" in refused.json["error"]) == (409, True)
    changed = client(ana).patch(ONE, json={"cron": "0 8 * * *"}).json
    assert (changed["paused"], changed["paused_by"], "q" in changed["filters"]) == (True, "operator", False)
    at("2027-03-20 07:00:01")
    assert mailed_titles() == []

    taskflow("schedule:continue", *what)
    at("2027-03-21 07:00:01")
    assert (mailed_titles(), client(ana).get(ONE).json["paused_by"]) == ([["Hers"]], None)


def test_operator_does_not_end_an_owners_pause(at, taskflow):
    ana = person()
    client(ana).post(SCHEDULES, json=MONDAYS | {"paused": True})
    taskflow("schedule:pause", ENTRY)
    assert "still skipped. The entry is paused by its owner." in taskflow("schedule:continue", ENTRY)
    at("2027-03-22 07:00:01")
    assert (mailed_titles(), client(ana).get(ONE).json["paused_by"]) == ([], "owner")


def test_owner_cannot_bring_back_what_an_operator_has_removed(taskflow):
    api = client(person())
    api.post(SCHEDULES, json=MONDAYS)
    taskflow("schedule:remove", ENTRY)
    for body in ({"paused": False}, {"cron": "@daily"}):
        refused = api.patch(ONE, json=body)
        assert (refused.status_code, "An operator has removed" in refused.json["error"]) == (409, True)
    assert (ENTRY in taskflow("schedule:list"), api.get(ONE).json["paused_by"]) == (False, "operator")
    assert api.delete(ONE).status_code == 204


def test_number_and_frequency_are_limited():
    api = client(person())
    for cron in ("*/30 * * * *", "0,59 8 1 1 *", "@every 59m"):
        assert "at most once an hour" in api.post(SCHEDULES, json={"cron": cron}).json["fields"]["cron"][0]
    for cron in ("mondays", "0 0 30 2 *", ""):
        assert list(api.post(SCHEDULES, json={"cron": cron}).json["fields"]) == ["cron"]
    replies = [api.post(SCHEDULES, json={"cron": "@every 1h"}) for _ in range(11)]
    assert [each.status_code for each in replies] == [201] * 10 + [409]


def test_filters_are_taken_back_in_the_form_in_which_they_come():
    api = client(person())
    given = {"status": "done, todo", "assigned_to": "me", "overdue": False, "due_after": "1 Jan 2030"}
    made = api.post(SCHEDULES, json={"cron": "@daily", "filters": given}).json
    assert made["filters"] == given | {"status": "todo,done", "due_after": "2030-01-01"}
    settable = ("cron", "paused", "format", "filters", "columns", "separator", "timezone", "notify")
    assert api.patch(ONE, json={name: made[name] for name in settable}).json == made
    assert api.get(api.post("/api/v1/exports", json={"filters": given}).location).json["filters"] == made["filters"]

    replaced = api.patch(ONE, json={"filters": {"q": "tax", "status": "done"}, "status": "todo"})
    assert replaced.json["filters"] == {"q": "tax", "status": "todo"}
    assert list(api.patch(ONE, json={"filters": {"format": "csv"}}).json["fields"]) == ["filters.format"]
    assert api.patch(ONE, json={"filters": {}}).json["filters"] == {}
