"""A beat's work, once a second: keep its lease, keep its definitions stored, and plan what is due."""

import socket
import time
from collections.abc import Mapping
from datetime import datetime

from taskflow import clock
from taskflow.database import reading
from taskflow.hosting.logs.background import BackgroundLog
from taskflow.ledger.leases import BEAT, Lease
from taskflow.ledger.pauses import all_pauses
from taskflow.schedule import schedule, schedule_clock
from taskflow.schedule.adding import reseal_entries
from taskflow.schedule.catalogue import all_entries
from taskflow.schedule.definitions import forget_removed, rewind_cursors, store_definitions
from taskflow.schedule.entry import Entry
from taskflow.schedule.operations import INTERRUPT
from taskflow.schedule.planner import Plan, plan_due

log = BackgroundLog(__name__)
RECHECK_SECONDS = 5
#: A crontab line's lease outlasts the process, so that the beat counts as alive until cron starts it again.
CRONTAB_LEASE_SECONDS = 150


class Beat:
    def __init__(self, defined: Mapping[str, Entry], lease: Lease) -> None:
        self.defined = defined
        self.lease = lease
        self._stored_at: float | None = None

    def tick(self) -> Plan:
        if self.lease.due:
            self.lease.renew()
        if self._stored_at is None:
            rewind_cursors()
            reseal_entries()
            self._store(schedule_clock.now(), overrule=True)
        now = schedule_clock.now()
        plan = plan_due(self.defined, now)
        _log(plan)
        if self.lease.may_judge and time.monotonic() - (self._stored_at or 0) >= RECHECK_SECONDS:
            rewind_cursors()
            self._store(now, overrule=False)
        return plan

    def _store(self, now: datetime, *, overrule: bool) -> None:
        store_definitions(self.defined, self.lease.id, now, overrule=overrule)
        # Just after an outage, a living beat may not have renewed yet. One that cron starts never gets any later.
        if not overrule or self.lease.details.get("crontab"):
            forget_removed(self.defined, self.lease.id, now)
        self._stored_at = time.monotonic()


def _log(plan: Plan) -> None:
    for run_id, request in zip(plan.run_ids, plan.requests, strict=True):
        fields = {"run_id": run_id, "entry": request.schedule, "slot": request.slot and clock.iso(request.slot)}
        log.info("Queued.", extra=fields)
    for skips in plan.skips:
        fields = {"entry": skips.entry.name, "slot": clock.iso(skips.series.last_slot), "slots": skips.series.slots}
        log.info("Skipped: %s", skips.verdict.reason, extra=fields)


class Minute:
    """`schedule:run`: a beat that lasts a moment, or a minute, for a crontab line."""

    def __init__(self, *, works: bool) -> None:
        self.lease = Lease(BEAT, {"crontab": True, "works": works}, seconds=CRONTAB_LEASE_SECONDS)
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
