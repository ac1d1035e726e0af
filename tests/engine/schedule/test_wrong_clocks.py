from datetime import timedelta

import pytest
from sqlalchemy import text
from sqlalchemy.exc import OperationalError

from shared.migrations import migrate
from taskflow import clock
from taskflow.beat.planning import Beat
from taskflow.database import engine
from taskflow.database.pools import Pool
from taskflow.ledger.leases import BEAT, Lease
from taskflow.schedule import schedule
from taskflow.schedule.why import why
from tests.support.jobs import quick
from tests.support.ledger import all_runs, claim, end
from tests.support.release import on_first_release


def slots(state):
    return [f"{each.slot:%d %H:%M}" for each in all_runs(schedule="it", state=state)]


def test_slots_come_again_after_the_databases_own_clock_was_ahead_and_none_runs_twice(no_entries, clockwork):
    schedule.job(quick).name("it").hourly().allow_overlapping()
    clockwork.tick("00:30", "03:00")
    end(claim(all_runs(state="queued")[0].id))
    clockwork.tick("04:00")

    clockwork.tick("00:31", "01:00", "02:00", "03:00", "04:00", beat=clockwork.new_beat())
    assert (slots("done"), slots("queued"), slots("skipped")) == (
        ["04 03:00"],
        ["04 01:00", "04 02:00", "04 04:00"],
        [],
    )


@pytest.mark.processes
def test_cursor_that_the_first_release_left_a_day_ahead_mends_itself(empty_database):
    on_first_release("""
        from datetime import timedelta
        from beat.planning import Beat
        from shared import clock
        from shared.queue.leases import BEAT, Lease
        from shared.schedule import schedule

        beat = Beat(schedule.entries(), Lease(BEAT))
        for hours in (-1, 24):
            beat.tick(clock.now() + timedelta(hours=hours))
    """)
    migrate()
    Beat(schedule.entries(), Lease(BEAT)).tick()

    now, timing = clock.now(), schedule.entries()["exports:detect-stuck"].timing
    assert [each for each in all_runs() if (each.last_slot or each.slot) > now] == []
    assert why("exports:detect-stuck", timing.next_slot(now + timedelta(minutes=1))).verdict == "upcoming"
    assert why("exports:detect-stuck", timing.next_slot(now - timedelta(minutes=30))).verdict == "missed"


def test_entry_whose_run_is_locked_holds_up_no_other(postgres, no_entries, clockwork):
    schedule.job(quick).name("locked").every_minute().without_overlapping(1)
    schedule.job(quick).name("it").every_minute().allow_overlapping()
    clockwork.tick("00:00", "00:01")
    with engine().connect() as holder:
        holder.execute(text("SELECT 1 FROM taskflow_runs FOR UPDATE"))
        with pytest.raises(OperationalError), Pool(deadline=5).in_use():
            clockwork.tick("00:02")
    assert slots("queued") == ["04 00:01", "04 00:02"]
