"""A date alone is that whole day in the entry's zone."""

import re

import pytest

from taskflow.database import transaction
from taskflow.ledger.tables import runs
from taskflow.schedule import operations
from tests.support.jobs import quick
from tests.support.ledger import all_runs, change, work_off
from tests.support.people import client, csrf, person


@pytest.mark.parametrize(
    ("zone", "day", "hours"),
    [
        ("Asia/Tokyo", "2026-03-10", 24),
        ("Europe/Berlin", "29 March 2026", 23),
        ("Europe/Berlin", "2026/10/25", 25),
        ("America/Havana", "2026-03-08", 23),  # which has no midnight
        ("America/Havana", "2026-03-07", 24),
        ("America/Havana", "2025-11-02", 25),  # which has two
    ],
)
def test_backfill_takes_the_whole_day(taskflow, zone, day, hours):
    operations.add("it", quick, "@hourly", zone)
    told = taskflow("schedule:backfill", "it", "--from", day, "--to", day, "--dry-run")
    assert re.match(rf"{hours} slots have no run, from (\S+) .* to \1 23:00", told)


def test_dashboard_and_another_zone_take_the_whole_day_too(taskflow):
    operations.add("it", quick, "0 9 * * *", "Asia/Tokyo")
    form = {"name": "it", "from": "2026-03-10", "to": "2026-03-11"}
    told = taskflow("schedule:backfill", "it", "--from=2026-03-01", "--to=2026-03-01", "--timezone=US/Pacific")
    assert "1 slot has no run, from 2026-03-02 09:00" in told
    admin = client(person(admin=True))
    admin.post("/ops/schedule/backfill", data=form | {"csrf": csrf(admin.get("/ops"))})
    assert [each.slot.day for each in all_runs()] == [2, 10, 11]


def test_why_answers_for_the_day(database, taskflow):
    def why(name, day):
        return taskflow("schedule:why", name, "--at", day)

    operations.add("daily", quick, "0 9 * * 1-5", "Asia/Tokyo")
    operations.add("often", quick, "0 */4 * * *", "Asia/Tokyo")
    taskflow("schedule:backfill", "daily", "--from=2026-03-13", "--to=2026-03-13")
    taskflow("schedule:backfill", "often", "--from=2026-03-13", "--to=2026-03-13 12:00")
    for _ in range(4):
        work_off()
    assert why("daily", "13 Mar 2026").startswith("2026-03-13 09:00:00 JST (2026-03-13T00:00:00Z) ran as run 1: done")
    assert re.match(r"2026-03-14 .* has no slot .* ran as run 1.* after it is 2026-03-16", why("daily", "2026-03-14"))

    change(3, state="skipped", reason="Closed.", slots=2, last_slot=all_runs()[3].slot)
    with transaction() as db:
        db.execute(runs.delete().where(runs.c.id == 4))
    told = why("often", "2026-03-13")
    assert "has 6 slots: 2 done, 2 skipped, 2 with no record. The first that is not done: 2026-03-13 04:00" in told
    assert "6 upcoming" in why("often", "2999-01-01")
