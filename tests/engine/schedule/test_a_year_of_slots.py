"""Random outages, restarts, pauses and up to three planners, across a year's clock changes."""

import random
from bisect import bisect_left, bisect_right
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from sqlalchemy import update

from taskflow.database import transaction
from taskflow.ledger.tables import LIVE, runs
from taskflow.schedule import operations, schedule
from tests.support.ledger import all_runs

START, END = datetime(2027, 1, 4, tzinfo=UTC), datetime(2028, 1, 4, tzinfo=UTC)
CHANGES = [datetime(2027, *day, tzinfo=UTC) for day in [(3, 14, 7), (3, 28, 1), (10, 31, 1), (11, 7, 6)]]
QUARTERS = [START + timedelta(minutes=15 * n) for n in range(1, 365 * 96 + 1)]


def daily(zone, hour, minute):
    """Worked out another way: on each day, the first instant at which the clock has reached that time."""
    first = {}
    for instant in [START, *QUARTERS]:
        wall = instant.astimezone(ZoneInfo(zone))
        if (wall.hour, wall.minute) >= (hour, minute):
            first.setdefault(wall.date(), instant)
    return [each for each in first.values() if each > START]


def every_second_hour(zone):
    walls = ((each, each.astimezone(ZoneInfo(zone))) for each in QUARTERS)
    return [instant for instant, wall in walls if wall.minute == 0 and wall.hour % 2 == 0]


def test_each_slot_runs_once_or_is_accounted_for(database, no_entries, clockwork):
    """Of three planners, one, two or all tick at each moment."""
    planners = 3
    dice = random.Random(f"{database} {planners}")
    prune = "exports:prune"
    schedule.command(prune).name("gap").daily_at("02:30").timezone("America/New_York").catch_up("all")
    schedule.command(prune).name("repeat").daily_at("01:30").timezone("America/New_York")
    schedule.command(prune).name("both").daily_at("02:15").timezone("Europe/Berlin").catch_up("none")
    schedule.command(prune).name("elapsed").every_two_hours().timezone("Europe/Berlin").wait_for_previous()
    expected = {
        "gap": daily("America/New_York", 2, 30),
        "repeat": daily("America/New_York", 1, 30),
        "both": daily("Europe/Berlin", 2, 15),
        "elapsed": every_second_hour("Europe/Berlin"),
    }
    near_changes = [change + timedelta(minutes=15 * dice.randint(-8, 8)) for change in CHANGES for _ in range(10)]
    on_time = [slot for slots in expected.values() for slot in dice.sample(slots[:-1], 8)]
    moments = [
        each + timedelta(seconds=dice.choice([0, 0, 1, 70]))
        for each in near_changes + on_time + dice.sample(QUARTERS[:-1], 50)
    ]
    beats = [clockwork.new_beat() for _ in range(planners)]

    with ThreadPoolExecutor(planners) as threads:
        for moment in [START, *sorted(moments), END]:
            clockwork.set(moment.isoformat())
            if dice.random() < 0.2 and moment > START:
                beats[dice.randrange(planners)] = clockwork.new_beat()
            (operations.pause if dice.random() < 0.1 else operations.resume)()
            list(threads.map(lambda beat: beat.tick(), dice.sample(beats, dice.randint(1, planners))))
            if dice.random() < 0.7:
                with transaction() as db:
                    db.execute(update(runs).where(LIVE).values(state="done", finished_at=moment))

    for name, slots in expected.items():
        accounted = Counter()
        for row in all_runs(schedule=name):
            covered = slots[bisect_left(slots, row.slot) : bisect_right(slots, row.last_slot or row.slot)]
            assert (len(covered), covered[:1]) == (row.slots or 1, [row.slot]), row
            assert row.state != "skipped" or row.reason
            accounted.update(covered)
        assert accounted == Counter(slots), name
        assert {row.state for row in all_runs(schedule=name)} >= {"done", "skipped"}
