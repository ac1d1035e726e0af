"""Repeating tasks, through the API."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import time_machine

from api.app import create_app
from shared.mail.sending import outbox
from taskflow import clock
from tests.support.ledger import all_runs, work_off
from tests.support.mail_server import text_of
from tests.support.people import client, person, task

TASKS = "/api/v1/tasks"


@pytest.fixture(autouse=True)
def new_year():
    with time_machine.travel(clock.parse_instant("2028-01-01 12:00")):
        yield


def finish(api, made):
    """Returns the next task."""
    next_id = api.patch(f"{TASKS}/{made['id']}", json={"status": "done"}).json["next_id"]
    return api.get(f"{TASKS}/{next_id}").json


def series(api, length, **fields):
    found = [api.post(TASKS, json={"title": "Again", **fields}).json]
    for _ in range(length):
        found.append(finish(api, found[-1]))
    return found


SERIES = [
    ("UTC", "monthly", "2028-01-31 09:00", ["2028-02-29 09:00", "2028-03-31 09:00", "2028-04-30 09:00"]),
    (
        "UTC",
        "yearly",
        "2028-02-29 09:00",
        [*(f"{year}-02-28 09:00" for year in (2029, 2030, 2031)), "2032-02-29 09:00"],
    ),
    ("Asia/Tokyo", "monthly", "2028-01-31 00:30", ["2028-02-29 00:30", "2028-03-31 00:30"]),
    ("Asia/Tokyo", " Weekdays", "2028-01-07 07:00", ["2028-01-10 07:00", "2028-01-11 07:00"]),
    ("UTC", "weekdays", "2028-01-08 07:00", ["2028-01-10 07:00"]),
    ("Europe/Berlin", "weekly", "2028-03-21 09:00", ["2028-03-28 09:00"]),
    # An hour that is skipped, one that is repeated, and a skipped one that ends at midnight.
    ("Europe/Berlin", "daily", "2028-03-25 02:30", ["2028-03-26 03:00", "2028-03-27 02:30"]),
    ("Europe/Berlin", "daily", "2028-10-28 02:30", ["2028-10-29 02:30", "2028-10-30 02:30"]),
    ("America/Nuuk", "daily", "2028-03-24 23:30", ["2028-03-26 00:00", "2028-03-26 23:30"]),
]


def test_series_keeps_its_local_time_and_its_day_of_the_month():
    api = client(person())
    for name, repeat, first, later in SERIES:
        api.patch("/api/v1/me", json={"timezone": name})
        zone = clock.parse_zone(name)
        made = series(api, len(later), repeat=repeat, due_at=clock.iso(clock.parse_instant(first, zone)))
        assert [f"{clock.parse_instant(it['due_at']).astimezone(zone):%F %R}" for it in made[1:]] == later


def test_next_task_is_a_copy_in_the_creators_zone_with_its_reminder(database):
    ana, ben = person(timezone="Europe/Berlin"), person("Ben", timezone="Asia/Tokyo")
    given = {"description": "All of it", "assigned_to": ben.id, "repeat": "weekly", "remind_at": "2028-03-21 07:00"}
    [first] = series(client(ana), 0, due_at="2028-03-21 08:00", **given)
    second = finish(client(ben), first)

    moved = {"id": 2, "due_at": "2028-03-28 07:00:00", "remind_at": "2028-03-28 06:00:00"}
    assert second == first | moved | dict.fromkeys(["created_at", "updated_at"], second["created_at"])
    [waiting] = all_runs(job="tasks:reminder-due", state="queued")
    assert waiting.run_at == clock.parse_instant(moved["remind_at"])


REMINDERS = [
    # The clocks change between a reminder and its task: in a later one, and in the first.
    ("weekly", "2028-03-20 09:00", "2028-03-17 17:00", ["2028-03-24 17:00", "2028-03-31 17:00"]),
    ("weekly", "2028-10-30 09:00", "2028-10-27 17:00", ["2028-11-03 17:00"]),
    # They skip the reminder's time, and the task's.
    ("daily", "2028-03-25 09:00", "2028-03-25 02:30", ["2028-03-26 03:00", "2028-03-27 02:30"]),
    ("daily", "2028-03-25 02:30", "2028-03-24 22:00", ["2028-03-25 22:00", "2028-03-26 22:00"]),
    ("monthly", "2028-01-31 09:00", "2028-01-30 12:00", ["2028-02-28 12:00", "2028-03-30 12:00"]),
]


def test_reminder_keeps_its_local_time_until_it_is_changed():
    api, zone = client(person(timezone="Europe/Berlin")), clock.parse_zone("Europe/Berlin")

    def local(made):
        return f"{clock.parse_instant(made['remind_at']).astimezone(zone):%F %R}"

    for repeat, *times, later in REMINDERS:
        due_at, remind_at = (clock.iso(clock.parse_instant(each, zone)) for each in times)
        _, *made = series(api, len(later), repeat=repeat, due_at=due_at, remind_at=remind_at)
        assert list(map(local, made)) == later
    api.patch(f"{TASKS}/{made[-1]['id']}", json={"remind_at": "2028-03-31T08:00+02:00"})
    april = finish(api, made[-1])
    assert local(april) == "2028-04-30 08:00"
    api.patch(f"{TASKS}/{april['id']}", json={"remind_at": None})
    assert finish(api, april)["remind_at"] is None


def test_task_that_is_finished_after_the_next_ones_reminder_has_that_mailed_at_once(no_entries, ledger):
    ana = person()
    times = {"due_at": clock.parse_instant("2027-12-31 17:00"), "remind_at": clock.parse_instant("2027-12-31 09:00")}
    finish(client(ana), vars(task(ana, "Water", repeat="daily", **times)))
    ledger.advance(seconds=5)
    assert ["- Water, due 2028-01-01 17:00:00" in text_of(mail) for mail in outbox] == [True]


def test_next_task_is_never_in_the_past_nor_given_to_someone_deactivated(taskflow):
    ana, ben = person(), person("Ben")
    taskflow("users:update", ben.email, "--inactive")
    times = {"due_at": clock.parse_instant("1990-01-31 13:00"), "remind_at": clock.parse_instant("1990-01-31 11:00")}
    for repeat, due in [("daily", "2028-01-01 13:00:00"), ("monthly", "2028-01-31 13:00:00")]:
        following = finish(client(ana), vars(task(ana, to=ben, repeat=repeat, **times)))
        assert (following["due_at"], following["assigned_to"]) == (due, None)


def test_it_is_made_once_however_often_the_task_is_reopened_and_even_if_it_was_deleted():
    api = client(person())
    series(api, 1, due_at="2028-02-01", repeat="daily")
    api.delete(f"{TASKS}/2")
    for change in ({"status": "todo", "due_at": "2028-03-01"}, {"status": "done"}) * 2:
        api.patch(f"{TASKS}/1", json=change)
    assert [(each["id"], each["next_id"]) for each in api.get(TASKS).json["data"]] == [(1, 2)]


def test_finishes_at_the_same_moment_make_one(database):
    ana, app = person(), create_app()
    task(ana, hours=1, repeat="daily")
    with ThreadPoolExecutor(6) as threads:
        clients = [client(ana, app) for _ in range(6)]
        replies = list(threads.map(lambda api: api.patch(f"{TASKS}/1", json={"status": "done"}), clients))
    assert ({each.json["next_id"] for each in replies}, len(clients[0].get(TASKS).json["data"])) == ({2}, 2)


def test_only_a_new_due_time_or_repeat_starts_the_series_anew():
    api = client(person())
    for change, due in [
        ({"title": "Other", "due_at": "2028-02-29 09:00"}, "2028-03-31 09:00:00"),
        ({"due_at": "2028-02-15 10:00"}, "2028-03-15 10:00:00"),
        ({"repeat": "weekly"}, "2028-03-07 09:00:00"),
    ]:
        _, february = series(api, 1, due_at="2028-01-31 09:00", repeat="monthly")
        api.patch(f"{TASKS}/{february['id']}", json=change)
        assert finish(api, february)["due_at"] == due


def test_move_to_another_zone_does_not_bring_the_same_day_again():
    api = client(person())
    api.patch("/api/v1/me", json={"timezone": "Europe/Berlin"})
    _, summer = series(api, 1, due_at="2028-03-25 09:00", repeat="daily")
    api.patch("/api/v1/me", json={"timezone": "UTC"})
    assert (summer["due_at"], finish(api, summer)["due_at"]) == ("2028-03-26 08:00:00", "2028-03-27 09:00:00")


def test_it_needs_a_due_time_and_ends_with_null_or_with_the_calendar():
    api = client(person())
    assert list(api.post(TASKS, json={"title": "a", "repeat": "daily"}).json["fields"]) == ["repeat"]
    assert "weekdays" in api.post(TASKS, json={"title": "a", "repeat": "hourly"}).json["error"]
    series(api, 0, due_at="2028-02-01", repeat="daily")
    assert list(api.patch(f"{TASKS}/1", json={"due_at": None}).json["fields"]) == ["due_at"]
    assert api.patch(f"{TASKS}/1", json={"due_at": None, "repeat": None, "status": "done"}).json["next_id"] is None
    assert series(api, 0, due_at="8999-06-01", repeat="yearly", status="done")[0]["next_id"] is None
    _, last = series(api, 1, due_at="2028-06-01", remind_at="8999-06-01 09:00", repeat="yearly")
    assert last["remind_at"] is None


def test_lists_and_exports_have_the_new_fields(database):
    api = client(person(timezone="Europe/Berlin"))
    series(api, 0, due_at="2028-02-01", remind_at="2028-07-01 09:00", repeat="daily")
    series(api, 0)
    for asked, ids in [("Daily, weekly", [1]), ("none", [2]), ("yearly", [])]:
        assert [each["id"] for each in api.get(TASKS, query_string={"repeat": asked}).json["data"]] == ids

    def exported(**fields):
        location = api.post("/api/v1/exports", json={"columns": ["remind_at", "repeat"], **fields}).location
        work_off()
        return api.get(f"{location}/download").text.splitlines()

    assert exported(repeat="daily")[1:] == ["2028-07-01 11:00:00,daily"]
    assert exported(format="jsonl") == [
        '{"remind_at":"2028-07-01 09:00:00","repeat":"daily"}',
        '{"remind_at":null,"repeat":null}',
    ]
