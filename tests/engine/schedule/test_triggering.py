"""A trigger that arrives while another transaction is queueing a run of the same entry."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from taskflow import clock, job
from taskflow.base.errors import Refused
from taskflow.database import transaction
from taskflow.schedule import operations, schedule
from tests.support.ledger import admit, all_runs
from tests.support.waiting import wait_for


@pytest.fixture
def work(postgres, no_entries):
    schedule.job(work := job("work")(lambda: None)).hourly()
    return work


@pytest.fixture
def race(postgres):
    def race(first, second):
        """What `second` gives, if it starts between `first` and that one's commit."""
        with ThreadPoolExecutor(1) as pool, transaction():
            first()
            later = pool.submit(second)
            wait_for(lambda: later.done() or postgres.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        return later.result()

    return race


def test_button_pressed_twice_queues_one_run_though_no_beat_has_stored_the_entry(work, race):
    shown_at = clock.parse_instant("2020-01-01")

    def press():
        operations.trigger("work", unless_since=shown_at)

    with pytest.raises(Refused, match="has just been triggered"):
        race(press, press)
    assert len(all_runs()) == 1


def test_triggered_run_does_not_start_beside_a_slot_that_is_being_queued(work, race, clockwork):
    def trigger_and_admit():
        operations.trigger("work")
        return admit(work)

    clockwork.tick("00:30")
    assert race(lambda: clockwork.tick("01:00"), trigger_and_admit) == []
    assert [each.slot for each in all_runs()] == [clock.now(), None]
