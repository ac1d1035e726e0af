from datetime import timedelta

import pytest

from taskflow import clock, job
from taskflow.base.errors import BadInput
from taskflow.database import transaction
from taskflow.ledger.claims import Ending
from taskflow.operations import control
from taskflow.schedule import operations, schedule
from taskflow.schedule.why import why
from tests.support.ledger import all_runs, claim, end, run, work_off
from tests.support.releases import Release


@pytest.fixture
def work(no_entries):
    return job("work")(lambda: None)


def at(text):
    return clock.parse_instant(f"2027-01-04 {text}")


def states(name="work"):
    return [(f"{each.slot:%M}", each.state) for each in sorted(all_runs(schedule=name), key=lambda each: each.slot)]


@pytest.mark.parametrize("kind", ["job", "call", "exec"])
def test_stale_run_is_skipped_and_says_why(work, clockwork, taskflow, kind):
    getattr(schedule, kind)({"job": work, "call": print, "exec": "false"}[kind]).name("it").every_minute().expires(50)
    clockwork.tick("00:00:30", "00:01:03")
    clockwork.set("00:01:50")
    work_off()

    [stale] = all_runs()
    assert (stale.state, stale.attempt, stale.expires_at) == ("skipped", 0, at("00:01:50"))
    assert "was skipped. It expired before it could start, 50 s after its slot." in why("it").explanation
    assert "skipped if 50s late" in taskflow("schedule:list")


@pytest.mark.parametrize("overlap", ["without_overlapping", "wait_for_previous", "allow_overlapping"])
def test_with_no_worker_only_the_fresh_slot_waits(work, clockwork, overlap):
    getattr(schedule.job(work).every_minute().expires("50s"), overlap)()
    clockwork.tick("00:00:30", "00:01", "00:02", "00:03")
    assert states() == [("01", "skipped"), ("02", "skipped"), ("03", "queued")]


def test_only_fresh_slots_are_caught_up_but_an_operator_may_ask_for_any(work, clockwork):
    schedule.job(work).every_minute().catch_up("all").expires(timedelta(seconds=150))
    clockwork.tick("00:00:30", "00:10:10")
    assert states() == [("01", "skipped"), ("08", "queued"), ("09", "queued"), ("10", "queued")]
    assert "missed. It expired before a beat could queue it, 2m30s after" in why("work", at("00:07")).explanation

    asked_for = [*operations.backfill("work", at("00:01"), at("00:01")), operations.trigger("work")]
    clockwork.set("02:00")
    work_off()
    assert {each.id for each in all_runs(state="done")} == set(asked_for)


def test_run_that_has_started_goes_on_but_is_not_tried_again_when_stale(work, clockwork):
    schedule.job(work).every_minute().expires(50)
    clockwork.tick("00:00:30", "00:01")
    claimed = claim(all_runs()[0].id)
    clockwork.tick("00:02")
    assert states() == [("01", "running"), ("02", "skipped")]
    end(claimed, Ending.FAILED, "ValueError")
    work_off()
    assert "before its next attempt could start" in run(claimed.run_id).reason


def test_added_entry_keeps_it_until_it_is_replaced(work, clockwork, taskflow):
    adding = ("schedule:add", "it", "--job", "work", "--cron", "* * * * *", "--replace")
    for flags, shown in ((["--expires", "90"], "1m30s"), ([], None), (["--expires", "2m"], "2m")):
        taskflow(*adding, *flags)
        assert [each.expires for each in operations.list_entries()] == [shown]
    clockwork.tick("00:01")
    assert all_runs()[0].expires_at == at("00:03")
    assert "not a duration" in taskflow(*adding, "--expires", "soon", code=2)


@pytest.mark.parametrize("bad", [0, -1, None, True, "soon", float("nan"), at("00:00")])
def test_bad_value_is_refused_at_load(work, bad):
    schedule.job(work).every_minute().expires(bad)
    with pytest.raises(BadInput, match=r"Entry 'work': .*(seconds|duration)"):
        schedule.entries()


def test_slot_that_fits_no_worker_gives_way_to_the_next_but_a_trigger_does_not(parts, no_entries, clockwork):
    schedule.job(Release("order: int, gift: bool = False").ship, order=1, gift=True).every_minute()
    clockwork.tick("00:00:30", "00:01")
    old = Release("order: int").start(parts)
    old.work()
    clockwork.tick("00:02")
    first, second = sorted(all_runs(job="ship"), key=lambda each: each.slot)
    assert (first.state, second.state) == ("skipped", "queued")

    with transaction() as db:
        control.cancel(db, second.id)
    operations.trigger("ship")
    old.start(parts).work()
    clockwork.tick("00:03")
    assert "ship takes no argument named gift" in why("ship").explanation
