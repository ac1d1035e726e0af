"""`schedule:run`: a beat that lasts a moment, or a minute, for a crontab line."""

import socket
import time
from datetime import datetime

from taskflow import clock
from taskflow.beat.planning import Beat
from taskflow.database import reading
from taskflow.ledger.leases import BEAT, Lease
from taskflow.ledger.pauses import all_pauses
from taskflow.schedule import schedule
from taskflow.schedule.catalogue import all_entries
from taskflow.schedule.operations import INTERRUPT

#: The lease outlasts the process, so that the beat counts as alive until cron starts it again.
LEASE_SECONDS = 150


class Minute:
    def __init__(self, *, works: bool) -> None:
        self.lease = Lease(BEAT, {"crontab": True, "works": works}, seconds=LEASE_SECONDS)
        self.lease.id = f"{socket.gethostname()}:crontab"
        self._interrupted_before = self._last_interrupt()
        self._beat = Beat(schedule.entries(), self.lease)
        self._ticked_at = now = clock.now()
        with reading() as db:
            stays = any(entry.timing.within_minutes for entry in all_entries(db).values())
        #: The time of its last tick.
        self.until: datetime = now.replace(second=59, microsecond=0) if stays else now

    def tick(self) -> None:
        self._ticked_at = clock.now()
        self._beat.tick()

    def stay(self) -> bool:
        """Tick each second until `until`. False means that `schedule:interrupt` cut that short."""
        while self._ticked_at < self.until:
            time.sleep(1 - time.time() % 1)
            if self._last_interrupt() != self._interrupted_before:
                return False
            self.tick()
        return True

    def _last_interrupt(self) -> datetime | None:
        with reading() as db:
            return all_pauses(db).get(INTERRUPT)
