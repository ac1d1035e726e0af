"""Turning `periodiq` into a TaskFlow beat.

periodiq is the clock and nothing else: it sends one actor every second, and sending it runs the planner.
"""

import atexit
import logging
import os
import signal
import threading
import time
from datetime import datetime
from types import FrameType
from typing import Any

import dramatiq
import pendulum
from dramatiq.brokers.stub import StubBroker

from taskflow.beat.planning import Beat
from taskflow.database.service_loop import ServiceLoop
from taskflow.hosting import settings
from taskflow.ledger.leases import BEAT, Lease
from taskflow.monitoring.watcher import Watcher
from taskflow.schedule import schedule
from taskflow.schedule.loading import load_daemon

log = logging.getLogger("taskflow.beat")
#: periodiq may sleep for four seconds as it starts.
MIN_LEASE_SECONDS = 5
STOP_SECONDS = 5
stopping = threading.Event()
_signalled = False


class EverySecond:
    """Stands where periodiq expects a cron expression."""

    def validate(self, _now: datetime) -> bool:
        return True

    def next_valid_date(self, _last: datetime) -> datetime:
        # From the clock: after a slow tick, a time in the past would make periodiq recurse.
        return pendulum.now("UTC").add(seconds=1).replace(microsecond=0)


class Tick(dramatiq.Actor[[], None]):
    def __init__(self, beat: Beat) -> None:
        self.beat = beat
        self._loop = ServiceLoop("plan")
        super().__init__(
            lambda: None,
            broker=StubBroker(middleware=[]),
            actor_name="plan",
            queue_name="beat",
            priority=0,
            options={"periodic": EverySecond()},
        )

    def send_with_options(self, **_options: Any) -> Any:
        if stopping.is_set():
            raise SystemExit(0)
        self._loop.perform(self._tick)
        self.beat.lease.details["troubles"] = list(filter(None, [self._loop.trouble(self.beat.lease.seconds)]))

    def _tick(self) -> float:
        self.beat.tick()
        return 1


def stop(_number: int, _frame: FrameType | None) -> None:
    """The next tick exits. An exception raised from here could land in a finalizer or a rollback, and be lost."""
    global _signalled
    if not _signalled:  # a second signal can land inside `set`, whose lock this thread then holds
        _signalled = True
        stopping.set()


def abandon_a_stuck_tick() -> None:
    """A tick is one transaction, so it may be dropped at any point: the next beat plans the same slots."""
    stopping.wait()
    time.sleep(STOP_SECONDS)
    os._exit(0)


def start_beat(app: str | None = None) -> None:
    """Call this in the module that `periodiq` is given. `app` stands in for TASKFLOW_APP."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    threading.Thread(target=abandon_a_stuck_tick, name="stopper", daemon=True).start()
    load_daemon(app)
    logging.getLogger("periodiq").setLevel(logging.ERROR)
    lease = Lease(BEAT, seconds=max(settings().lease_seconds, MIN_LEASE_SECONDS))
    Watcher(lease).start()
    atexit.register(lease.release)
    dramatiq.set_broker(Tick(Beat(schedule.entries(), lease)).broker)
    log.info("The beat is planning %d entries.", len(schedule.entries()))
