"""`every()` with `since`, and the cron steps that are meant as an interval."""

from datetime import UTC, date, datetime
from itertools import islice
from zoneinfo import ZoneInfo

import pytest

from taskflow.base.errors import BadInput
from taskflow.clock import iso, parse_instant
from taskflow.schedule import next_slots, operations, schedule
from taskflow.schedule.registry import Schedule
from taskflow.schedule.timing import stored_timing
from taskflow.schedule.why import why
from tests.support.ledger import all_runs
from tests.support.people import PASSWORD, client, csrf, person
from tests.support.release import on_first_release
from tests.support.site import configure

BERLIN = "Europe/Berlin"


def entry():
    return Schedule().call(print).timezone(BERLIN)


def slots(definition, after, count):
    timing = stored_timing(definition.build().timing.stored)
    return [iso(each)[5:16] for each in islice(timing.slots(parse_instant(after)), count)]


@pytest.mark.parametrize(
    "since",
    [
        "2027-03-15 09:00",
        " 15 March 2027 9:00",
        "2027-03-15T08:00:00Z",
        datetime(2027, 3, 15, 9),  # noqa: DTZ001
        datetime(2027, 3, 15, 8, tzinfo=UTC),
        datetime(2027, 3, 15, 9, tzinfo=ZoneInfo(BERLIN)),
    ],
)
def test_every_second_monday_starts_at_since_and_keeps_its_wall_time(since):
    assert slots(entry().every("2w", since=since), "2026-01-01", 3) == ["03-15T08:00", "03-29T07:00", "04-12T07:00"]
    assert slots(entry().every("2w", since=since), "2027-10-11 07:00", 2) == ["10-25T07:00", "11-08T08:00"]


@pytest.mark.parametrize("since", [date(2027, 3, 15), "2027-03-15", "March 15, 2027"])
def test_date_takes_its_time_from_at(since):
    assert slots(entry().every("2w", since=since), "2027-01-01", 1) == ["03-14T23:00"]
    assert slots(entry().at("9am").every("2w", since=since).mondays(), "2027-01-01", 1) == ["03-15T08:00"]


def test_time_that_the_clocks_skip_or_repeat_fires_once():
    daily = entry().every("1d", since="2027-03-28 02:30")
    assert slots(daily, "2027-03-01", 2) == ["03-28T01:00", "03-29T00:30"]
    assert slots(daily, "2027-10-30 12:00", 2) == ["10-31T00:30", "11-01T01:30"]
    assert slots(daily, "2027-10-31 01:10", 1) == ["11-01T01:30"]


def test_interval_of_no_whole_days_follows_elapsed_time():
    expected = ["03-28T00:10", "03-28T01:40", "03-28T03:10"]
    assert slots(entry().every("90m", since="2027-03-28 01:10"), "2027-03-01", 3) == expected


@pytest.mark.parametrize(("length", "since"), [("2w", "2027-03-15 09:00"), ("90m", "2027-10-31T02:30:05+01:00")])
def test_listed_expression_gives_the_same_times(length, since):
    timing, after = entry().every(length, since=since).build().timing, parse_instant("2027-01-01")
    assert entry().cron(timing.expression).build().timing == timing
    assert next_slots(timing.expression, timezone=BERLIN, after=after) == [timing.next_slot(after)]


@pytest.mark.parametrize(
    ("since", "cause"),
    [("Monday", "not a time"), (3, "takes a date"), (datetime(2027, 1, 4, 9, 0, 0, 17, UTC), "fixed time")],
)
def test_bad_since_names_its_cause(since, cause):
    with pytest.raises(BadInput, match=cause):
        entry().every("2w", since=since).build()


def test_since_with_a_time_contradicts_at():
    with pytest.raises(BadInput, match="contradicts"):
        entry().every("2w", since="2027-01-04 00:00").at("9:00").build()


def test_it_is_planned_listed_explained_and_shown(no_entries, clockwork, taskflow):
    operations.add("it", "tasks:remind", "@every 2 weeks since 2027-03-14 02:30", BERLIN)
    words = "Every 2 weeks on Sunday at 02:30 since 2027-03-14"
    assert words in taskflow("schedule:list")
    assert "@every 2w since 2027-03-14 02:30" in taskflow("schedule:list")
    assert "2027-04-11 02:30:00 CEST (2027-04-11T00:30:00Z)  Sunday" in taskflow("schedule:next", "it")
    assert "The slot after it is 2027-03-14 02:30:00 CET" in why("it").explanation
    person(admin=True)
    browser = client()
    login = {"csrf": csrf(browser.get("/ops/login")), "email": "ana@example.com", "password": PASSWORD}
    browser.post("/ops/login", data=login)
    assert words in browser.get("/ops/schedule").text
    assert words in browser.get("/ops/schedule/entry?name=it").text
    clockwork.tick("2027-03-14 01:30")
    assert [iso(each.slot) for each in all_runs()] == ["2027-03-14T01:30:00Z"]
    assert why("it", parse_instant("2027-03-28 01:30")).verdict == "moved"


@pytest.mark.processes
def test_interval_without_since_is_stored_as_the_first_release_stored_it():
    configure(DATABASE_URL="sqlite:///storage/first.db")
    theirs = on_first_release("""
        from shared.schedule import schedule
        print(schedule.call(print).every("2w").build().timing.stored)
    """)
    assert schedule.call(print).every("2w").build().timing.stored == theirs.strip()


@pytest.mark.parametrize(
    ("expression", "advice"),
    [
        ("*/90 * * * *", 'every("90m")'),
        ("1,0-59/61 * * * *", 'every("61m")'),
        ("0 */36 * * *", 'every("36h")'),
        ("0 0 */45 * *", 'every("45d", since='),
        ("0 0 1 */24 *", 'every("730d", since='),
        ("0 0 * * mon/14", 'every("14d", since='),
    ],
)
def test_step_wider_than_its_field_is_refused_with_the_interval_to_write(expression, advice, taskflow):
    with pytest.raises(BadInput) as refusal:
        entry().cron(expression).build()
    assert advice in str(refusal.value)
    assert advice in taskflow("schedule:next", expression, code=2)


def test_step_as_wide_as_its_field_means_what_it_says():
    assert next_slots("*/60 */24 * */12 *", after=parse_instant("2027-01-04")) == [parse_instant("2027-01-05")]


def test_whole_days_keep_the_time_of_day_in_the_zone_of_since():
    fortnightly = Schedule().call(print).every("2w", since=datetime(2027, 3, 22, 9, tzinfo=ZoneInfo(BERLIN)))
    assert slots(fortnightly, "2027-03-01T00:00Z", 2) == ["03-22T08:00", "04-05T07:00"]
