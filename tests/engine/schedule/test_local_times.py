import pytest

from taskflow import clock, job
from taskflow.base.errors import BadInput
from taskflow.schedule import schedule
from taskflow.schedule.spelling import local, read_time

NEW_YORK = clock.parse_zone("America/New_York")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("2027-01-04 07:30", "2027-01-04T12:30:00Z"),
        (" 4 jan 2027  7:30 est ", "2027-01-04T12:30:00Z"),
        ("2027-01-04 07:30 utc", "2027-01-04T07:30:00Z"),
        ("2027-11-07 01:30 EDT", "2027-11-07T05:30:00Z"),
        ("2027-11-07 01:30-05:00", "2027-11-07T06:30:00Z"),
    ],
)
def test_time_is_read_in_the_zone_unless_it_names_another(typed, meant):
    assert clock.iso(read_time(typed, NEW_YORK)) == meant


@pytest.mark.parametrize(
    ("typed", "why"),
    [
        ("2027-11-07 01:30", "came twice .* Write 2027-11-07 01:30:00-04:00 or 2027-11-07 01:30:00-05:00"),
        ("2027-03-14 02:30", "does not exist in America/New_York.* 2027-03-14 03:30:00-04:00"),
        ("2027-01-04 07:30 EDT", "was on EST then, not EDT"),
        ("soon", r"not a time.*\(America/New_York\)"),
    ],
)
def test_unclear_time_is_refused_with_the_reason(typed, why):
    with pytest.raises(BadInput, match=why):
        read_time(typed, NEW_YORK)


def test_day_whose_midnight_was_skipped_starts_when_the_clocks_did():
    assert clock.iso(read_time("2026-09-06", clock.parse_zone("America/Santiago"))) == "2026-09-06T04:00:00Z"


@pytest.mark.parametrize("name", ["America/New_York", "Asia/Kathmandu", "America/Sao_Paulo", "Pacific/Guam", "UTC"])
def test_time_can_be_typed_as_it_is_shown(name):
    zone = clock.parse_zone(name)
    for instant in map(clock.parse_instant, ("2027-11-07 05:30", "2027-11-07 06:30")):
        assert read_time(local(instant, zone), zone, otherwise=clock.parse_zone("UTC")) == instant


def test_commands_show_and_read_times_in_the_entrys_zone(no_entries, clockwork, taskflow):
    schedule.job(job("work")(lambda: None)).name("it").daily_at("7:30").timezone("Asia/Tokyo")
    clockwork.tick("22:00", "22:30")
    coming = "2027-01-06 07:30:00 JST (2027-01-05T22:30:00Z)"
    assert coming in taskflow("schedule:list")
    assert taskflow("schedule:next", "it").startswith(f"{coming}  Wednesday\n")
    assert taskflow("schedule:history", "it").splitlines()[2].startswith("2027-01-05 07:30:00 JST | 1")
    for at in (["2027-01-05 07:30 JST"], ["2027-01-05 07:30"], ["2027-01-04 22:30", "--timezone", "utc"]):
        answer = taskflow("schedule:why", "it", "--at", *at)
        assert answer.startswith("2027-01-05 07:30:00 JST (2027-01-04T22:30:00Z) is run 1")
    assert taskflow("schedule:next", "it", "--after", "2027-01-06 07:00").startswith(coming)
    morning = ("--from", "2027-01-04 07:00", "--to", "2027-01-04 08:00", "--dry-run")
    assert taskflow("schedule:backfill", "it", *morning).startswith("1 slot has no run, from 2027-01-04 07:30:00 JST")


def test_why_answers_for_a_skipped_hour_only_if_a_slot_was_moved(no_entries, clockwork, taskflow):
    schedule.job(job("work")(lambda: None)).name("it").daily_at("2:30").timezone("America/New_York")
    ask = ("schedule:why", "it", "--at")
    assert "Its one slot: 2027-03-14 03:00:00 EDT" in taskflow(*ask, "2027-03-14 02:30")
    assert "does not exist" in taskflow(*ask, "2027-03-14 02:10", code=2)
