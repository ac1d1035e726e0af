import pytest
import time_machine

from taskflow import clock
from taskflow.beat.planning import Beat
from taskflow.ledger.leases import BEAT, Lease
from taskflow.schedule import schedule, schedule_clock


class Clockwork:
    """Frozen time, and beats that tick when told to."""

    def __init__(self, traveller):
        self._traveller = traveller
        self._beat = None

    def set(self, text):
        self._traveller.move_to(clock.parse_instant(text if "-" in text else f"{clock.now():%F} {text}"))

    def new_beat(self, entries=None):
        self._beat = Beat(entries or schedule.entries(), Lease(BEAT))
        return self._beat

    def tick(self, *times, beat=None):
        for text in times:
            self.set(text)
            (beat or self._beat or self.new_beat()).tick()


@pytest.fixture
def clockwork(monkeypatch):
    monkeypatch.setattr(schedule_clock, "now", lambda db=None: clock.now())  # also on PostgreSQL
    with time_machine.travel(clock.parse_instant("2027-01-04 00:00"), tick=False) as traveller:
        yield Clockwork(traveller)
