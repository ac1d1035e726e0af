import json

import pytest

from taskflow import clock, job
from taskflow.base.errors import Refused, Skip
from taskflow.database import reading, transaction
from taskflow.jobs.definition import known_jobs
from taskflow.monitoring.job_figures import figures_by_job
from taskflow.operations import control
from taskflow.schedule import operations, schedule
from taskflow.schedule.backfilling import live_backfills
from taskflow.schedule.why import past_slots, place, why
from tests.support.ledger import all_runs, claim, end, run, work_off


@pytest.fixture
def entry(database, no_entries):
    return schedule.job(job("work")(lambda: None)).name("it").hourly()


def at(hour):
    return clock.parse_instant(f"2027-01-04 {hour}:00")


def backfill(first, last, **options):
    return operations.backfill("it", at(first), at(last), **options)


def history(limit=99, before=None):
    with reading() as db:
        return past_slots(db, "it", limit=limit, before=before)


def hours():
    """Oldest first: each row's first hour, how many slots it counts, and its state."""
    return [(each.slot and each.slot.hour, each.slots or 1, each.state) for each in history()[::-1]]


def test_backfilled_slots_leave_their_series_of_skips_and_stand_in_slot_order(entry, clockwork):
    operations.pause("it")
    clockwork.tick("00:30", "09:00")
    clockwork.set("09:10")
    for first, last in ((9, 9), (4, 5), (1, 1)):
        backfill(first, last)
    operations.trigger("it")
    clockwork.tick("10:00", "11:00")

    assert [each for each in hours() if each[0]] == [
        *[(1, 1, "queued"), (2, 2, "skipped"), (4, 1, "queued"), (5, 1, "queued")],
        *[(6, 3, "skipped"), (9, 1, "queued"), (10, 2, "skipped")],
    ]
    assert len(history()) == 8
    assert history(3) + history(before=place(history(3)[-1])) == history()
    assert "2 slots, from 2027-01-04T02:00:00Z to 2027-01-04T03:00:00Z" in why("it", at(3)).explanation
    assert why("it", at(4)).explanation.endswith("A backfill queued it.")

    backfill(1, 11)
    assert hours().count((None, 1, "queued")) == 1
    assert [each for each in hours() if each[0]] == [(hour, 1, "queued") for hour in range(1, 12)]


def test_slots_that_a_condition_or_the_job_skipped_appear_once_too(database, no_entries, clockwork):
    @job("work")
    def work() -> None:
        print("looked")
        if not ready:
            raise Skip("Nothing to do.")

    ready = False
    schedule.job(work).name("it").hourly().when(lambda: ready or clock.now().hour not in (1, 2, 4))
    for moment in ("00:30", "01:00", "02:00", "03:00", "04:00"):
        clockwork.tick(moment)
        work_off()
    assert hours() == [(1, 2, "skipped"), (3, 1, "skipped"), (4, 1, "skipped")]
    by_the_job, ready = history()[1].id, True
    backfill(2, 4)
    work_off()
    assert hours() == [(1, 1, "skipped"), (2, 1, "done"), (3, 1, "done"), (4, 1, "done")]
    assert (run(by_the_job).reason, run(by_the_job).slot) == ("Nothing to do.", None)


def test_series_of_skips_from_other_times_keeps_its_count(entry, clockwork):
    operations.pause("it")
    clockwork.tick("00:30", "04:00")
    schedule.remove("it")
    schedule.job(known_jobs()["work"]).name("it").every_thirty_minutes()
    backfill(2, 3)
    assert [each for each in hours() if each[2] == "skipped"] == [(1, 4, "skipped")]


def test_one_action_cancels_a_backfill_and_what_had_not_started_can_be_backfilled_again(entry, clockwork):
    entry.after(lambda: None)
    clockwork.tick("08:30", "09:00")
    [on_time] = all_runs()
    done, running, forgotten, _ = backfill(1, 4)
    backfill(6, 7)
    end(claim(done))
    claim(running)
    with reading() as db:
        first, second = live_backfills(db, schedule.entries()["it"])
    assert (first.left, first.first, first.last, second.left) == (3, at(2), at(4), 2)

    assert operations.cancel_backfill("it", first.tag) == 3
    assert [each.slot for each in all_runs(schedule="it", state="queued")] == [on_time.slot, at(6), at(7)]
    with transaction() as db:
        [hook] = all_runs(hook_of=forgotten)
        control.cancel(db, hook.id)
        control.forget(db, forgotten)
    assert "cancelled before it started" in why("it", at(3)).explanation
    assert (operations.cancel_backfill("it"), run(on_time.id).state) == (2, "queued")

    with pytest.raises(Refused, match="By now that is 6 slots, not 4"):
        backfill(1, 9, at_most=4)
    backfill(1, 7)
    assert hours() == [(1, 1, "done"), (2, 1, "cancelled"), *((hour, 1, "queued") for hour in (3, 4, 5, 6, 7, 9))]
    assert {each.hook_of for each in all_runs(state="queued") if each.hook_of} == {done, running}
    assert figures_by_job(clock.now())["work"].outcomes["cancelled"] == 5, "a counter never falls"


def test_command_counts_first_and_asks_on_a_terminal(no_entries, clockwork, taskflow):
    schedule.job(job("work")(lambda: None)).name("every minute").every_minute()
    clockwork.set("2027-01-05 12:00")
    day = ("schedule:backfill", "every minute", "--from", "2027-01-04", "--to", "2027-01-04 23:59")
    assert taskflow(*day, "--dry-run").startswith("1,440 slots have no run, from 2027-01-04T00:00:00Z to")
    assert "Nothing was queued." in taskflow(*day, code=1, answer="n")
    assert "Queued 1 slot that had no run." in taskflow(*day[:-1], "2027-01-04 00:00", answer="n")
    assert taskflow(*day).splitlines()[1:] == [
        "Queued 1,439 slots that had no run.",
        "To take that back: taskflow schedule:cancel-backfill 'every minute'",
    ]
    assert taskflow(*day) == "No slot of that time lacks a run.\n"
    assert taskflow("schedule:cancel-backfill", "every minute").startswith("Cancelled 1,440 runs.")
    [latest] = json.loads(taskflow("schedule:history", "every minute", "--limit", 1, "--json"))
    assert (latest["slot"], latest["state"]) == ("2027-01-04T23:59:00Z", "cancelled")
