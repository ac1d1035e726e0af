"""A beat's work, once a second: keep its lease, keep its definitions stored, and plan what is due."""

import time
from collections.abc import Mapping
from datetime import datetime

from taskflow.clock import iso
from taskflow.hosting.logs.background import BackgroundLog
from taskflow.ledger.leases import Lease
from taskflow.schedule import schedule_clock
from taskflow.schedule.adding import reseal_entries
from taskflow.schedule.definitions import forget_removed, store_definitions
from taskflow.schedule.entry import Entry
from taskflow.schedule.planner import Plan, plan_due
from taskflow.schedule.rewinding import rewind_cursors

log = BackgroundLog(__name__)
RECHECK_SECONDS = 5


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
        fields = {"run_id": run_id, "entry": request.schedule, "slot": request.slot and iso(request.slot)}
        log.info("Queued.", extra=fields)
    for skips in plan.skips:
        fields = {"entry": skips.entry.name, "slot": iso(skips.series.last_slot), "slots": skips.series.slots}
        log.info("Skipped: %s", skips.verdict.reason, extra=fields)
