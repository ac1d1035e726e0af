from itertools import islice, permutations

import pytest

from taskflow.base.errors import BadInput
from taskflow.clock import parse_instant
from taskflow.schedule.registry import Schedule
from tests.support.site import configure
from workers.jobs.remind import remind

FRIDAY = parse_instant("2027-01-01 00:00:00")


def nothing():
    pass


def built(chain):
    schedule = Schedule()
    eval(f"schedule.call(nothing).{chain}")
    return schedule.entries()["nothing"]


def upcoming(entry, count):
    return [f"{slot:%a %d %H:%M}" for slot in islice(entry.timing.slots(FRIDAY), count)]


NUMBERS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "ten": 10, "fifteen": 15, "twenty": 20, "thirty": 30}
WEEK = ["sundays", "mondays", "tuesdays", "wednesdays", "thursdays", "fridays", "saturdays"]
VOCABULARY = {
    "every_second()": "@every 1s",
    **{f"every_{word}_seconds()": f"@every {n}s" for word, n in NUMBERS.items() if n not in (3, 4, 6)},
    "every_minute()": "* * * * *",
    **{f"every_{word}_minutes()": f"*/{n} * * * *" for word, n in NUMBERS.items() if n not in (6, 20)},
    **{f"every_{word}_hours()": f"0 */{n} * * *" for word, n in NUMBERS.items() if n in (2, 3, 4, 6)},
    **{f"daily().{day}()": f"0 0 * * {number}" for number, day in enumerate(WEEK)},
    "hourly()": "0 * * * *",
    "hourly_at(17)": "17 * * * *",
    "every_odd_hour(5)": "5 1-23/2 * * *",
    "daily()": "0 0 * * *",
    "daily_at('13:05')": "5 13 * * *",
    "at(' 1:05 PM')": "5 13 * * *",
    "twice_daily(1, 13)": "0 1,13 * * *",
    "twice_daily_at(1, 13, 15)": "15 1,13 * * *",
    "weekly()": "0 0 * * 0",
    "weekly().daily_at('9')": "0 9 * * 0",
    "weekly_on(1, '8:00')": "0 8 * * 1",
    "weekly_on(['Mon', 7])": "0 0 * * 0,1",
    "monthly()": "0 0 1 * *",
    "monthly_on(4, '15:00')": "0 15 4 * *",
    "twice_monthly(1, 16, '13:00')": "0 13 1,16 * *",
    "last_day_of_month('15:00')": "0 15 L * *",
    "quarterly()": "0 0 1 1-12/3 *",
    "yearly()": "0 0 1 1 *",
    "yearly_on(6, 1, '17:00')": "0 17 1 6 *",
    "every('1h30m')": "@every 1h30m",
    "every('90 Minutes')": "@every 1h30m",
    "cron('@every 36h')": "@every 1d12h",
    "weekdays().hourly()": "0 * * * 1-5",
    "hourly().weekends().on_one_server().run_in_background()": "0 * * * 0,6",
    "hourly().days([0, 3])": "0 * * * 0,3",
}


def test_vocabulary():
    assert {chain: built(chain).timing.expression for chain in VOCABULARY} == VOCABULARY


def test_order_never_matters():
    steps = ["weekly()", "mondays()", "at('13:00')", "timezone('Europe/Berlin')"]
    assert {tuple(upcoming(built(".".join(order)), 2)) for order in permutations(steps)} == {
        ("Mon 04 12:00", "Mon 11 12:00")
    }


def test_days_narrow_a_date_where_cron_would_widen_it():
    assert upcoming(built("monthly().mondays()"), 2) == ["Mon 01 00:00"] * 2


def test_window_across_midnight():
    night = {23, 0, 1, 2, 3, 4}
    for method, hours in {"between": night, "unless_between": set(range(24)) - night}.items():
        entry = built(f"hourly().{method}('22:30', '04:30')")
        assert {slot.hour for slot in islice(entry.timing.slots(FRIDAY), 48)} == hours


def test_groups_nest_and_the_nearest_setting_wins():
    configure(SCHEDULE_TIMEZONE="Asia/Tokyo")
    schedule = Schedule()
    with schedule.group().daily_at("6:00").tries(5).before(nothing):
        with schedule.group().timezone("UTC").weekdays().on_queue("slow"):
            schedule.job(remind, hours=4).name("inherits").before(print)
            schedule.job(remind).name("hourly").hourly().tries(2)
        schedule.job("tasks:remind").name("weekly").weekly()
    schedule.command("tasks:remind   --hours 4").hourly()

    entries = schedule.entries().values()
    assert [(e.name, e.timing.expression, e.timing.timezone, e.tries, e.queue, e.before) for e in entries] == [
        ("inherits", "0 6 * * 1-5", "UTC", 5, "slow", (nothing, print)),
        ("hourly", "0 * * * 1-5", "UTC", 2, "slow", (nothing,)),
        ("weekly", "0 6 * * 0", "Asia/Tokyo", 5, None, (nothing,)),
        ("tasks:remind --hours 4", "0 * * * *", "Asia/Tokyo", None, None, ()),
    ]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("call(nothing).daily_at('25:00')", "time of day"),
        ("call(nothing).daily().timezone('Mars')", "time zone"),
        ("call(nothing).cron('* * * * 9')", "day-of-week"),
        ("call(nothing).hourly_at(60)", "minute"),
        ("call(nothing).yearly_on(2, 30)", "day-of-month"),
        ("call(nothing).daily().days(8)", "weekday"),
        ("call(nothing).weekdays()", "no frequency"),
        ("call(nothing).daily().hourly()", "two frequencies"),
        ("call(nothing).hourly().at('9:00')", "contradicts"),
        ("call(nothing).daily_at('9:00').between('10:00', '11:00')", "no possible slot"),
        ("call(nothing).cron('* * * * 1').tuesdays()", "no possible slot"),
        ("call(nothing).every_second().between('1:00', '2:00').unless_between('0:00', '3:00')", "no possible slot"),
        ("call(nothing).daily().catch_up('some')", "catch_up"),
        ("call(nothing).daily().when(lambda missing: True)", "condition"),
        ("call(nothing).daily().then(nothing)", "not a job"),
        ("call(nothing).daily().send_output_to('../up')", "output path"),
        ("call(nothing).daily().email_output_to('nobody')", "mail address"),
        ("call(lambda missing: 0).daily()", "arguments"),
        ("command('tasks:remnid').daily()", "No job"),
        ("command('tasks:remind --days 4').daily()", "--days"),
        ("job(remind, hours='four').daily()", "hours"),
        ("exec('true').daily().name('mine'); schedule.exec('false').daily()", "twice"),
    ],
)
def test_bad_entry_fails_at_load_by_name(code, cause):
    schedule = Schedule()
    exec(f"schedule.{code}.name('mine')")
    with pytest.raises(BadInput, match=f"Entry 'mine'.*{cause}"):
        schedule.entries()


def test_removed_entry_can_be_defined_anew():
    schedule = Schedule()
    schedule.command("exports:prune").daily()
    schedule.remove("exports:prune")
    schedule.command("exports:prune").hourly()
    assert schedule.entries()["exports:prune"].timing.expression == "0 * * * *"
    with pytest.raises(BadInput, match="typo"):
        schedule.remove("typo")
