"""A catch-up never starts in a time that its entry excludes. 4 January 2027 is a Monday."""

import pytest

from taskflow.clock import parse_instant
from taskflow.schedule import operations, schedule
from taskflow.schedule.why import why
from tests.support.ledger import all_runs, work_off
from tests.support.release import on_first_release

pytestmark = pytest.mark.usefixtures("no_entries")


@pytest.fixture
def entry(no_entries):
    return schedule.call(print).name("it")


def done():
    work_off()
    return [f"{each.slot:%d %H:%M}" for each in all_runs(state="done")]


@pytest.mark.parametrize("policy", ["latest", "all"])
@pytest.mark.parametrize(
    ("narrow", "slot", "back"),
    [
        (lambda it: it.hourly().between("15:00", "17:00"), "04 17:00", "05 03:26"),
        (lambda it: it.hourly().unless_between("17:30", "6:00"), "04 17:00", "05 03:26"),
        (lambda it: it.hourly().between("15:00", "17:00").timezone("Asia/Tokyo"), "04 08:00", "04 16:00"),
        (lambda it: it.daily_at("9:00").weekdays(), "08 09:00", "09 09:30"),
        (lambda it: it.every("1h").mondays(), "04 23:00", "05 03:26"),
    ],
)
def test_slot_is_missed_if_the_beat_returns_in_an_excluded_time(entry, clockwork, policy, narrow, slot, back):
    narrow(entry).catch_up(policy)
    clockwork.tick("00:30", f"2027-01-{back}")
    answer = why("it", parse_instant(f"2027-01-{slot}"))
    assert (answer.verdict, "a time that the entry excludes" in answer.explanation) == ("missed", True)
    assert done() == []


@pytest.mark.parametrize(("back", "slot"), [("16:26", "04 16:00"), ("17:00:40", "04 17:00")])
def test_slot_is_caught_up_until_the_windows_last_minute_is_over(entry, clockwork, back, slot):
    entry.hourly().between("15:00", "17:00")
    clockwork.tick("00:30", back)
    assert done() == [slot]


def test_weekly_entry_is_caught_up_on_another_day(entry, clockwork):
    entry.weekly_on(1, "8:00")
    clockwork.tick("00:30", "2027-01-05 03:26")
    assert done() == ["04 08:00"]


def test_catch_up_that_waits_until_the_window_has_closed_is_missed_but_a_backfill_runs(database, entry, clockwork):
    entry.hourly().between("15:00", "17:00").catch_up("all")
    clockwork.tick("00:30", "16:26")
    clockwork.set("2027-01-05 03:26")
    assert done() == []
    first, last = parse_instant("2027-01-04 15:00"), parse_instant("2027-01-04 16:00")
    assert [why("it", each).verdict for each in (first, last)] == ["missed", "missed"]
    operations.backfill("it", first, last)
    assert done() == ["04 15:00", "04 16:00"]


@pytest.mark.processes
def test_times_are_stored_as_the_first_release_stored_them(empty_database, entry):
    theirs = on_first_release("""
        from shared.schedule import schedule
        print(schedule.call(print).hourly().weekdays().between("8:00", "17:00").build().timing.stored)
    """)
    assert entry.hourly().weekdays().between("8:00", "17:00").build().timing.stored == theirs.strip()
