"""The watcher: a thread in every worker and beat. One of them leads: it sends the alerts, and tallies the runs."""

import time

from sqlalchemy.exc import DBAPIError

from taskflow.database import OUTAGES, reading, transaction
from taskflow.database.errors import affects_every_row
from taskflow.database.service_loop import ServiceLoop
from taskflow.hosting import current_host, settings
from taskflow.ledger.leases import BEAT, WORKER, Lease, live_processes
from taskflow.ledger.probe import probe_database
from taskflow.ledger.tallies import roll_up
from taskflow.monitoring.alerts import alert_recipients, send_notices
from taskflow.monitoring.findings import database_finding, other_findings
from taskflow.monitoring.incidents import reconcile
from taskflow.monitoring.outage import OutageReporter

DEADLINE_SECONDS = 30
DETAILS_SECONDS = 60
ROLL_UP_SECONDS = 2


class Watcher:
    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        #: What a restart may take. Nothing that passes sooner is worth waking anyone.
        self.grace = 2 * settings().lease_seconds
        self._loop = ServiceLoop("watch for trouble", deadline=DEADLINE_SECONDS)
        self._details_noted = float("-inf")
        self._leads = False
        self._outage = OutageReporter(lease.id)

    def start(self) -> None:
        self._loop.start(self._round)

    def watch(self) -> None:
        """One round."""
        self._leads = False
        try:
            self._look()
        except DBAPIError as error:
            if not isinstance(error, OUTAGES) and not affects_every_row(error):
                raise
            self._outage.database_is_down(database_finding(error))
        else:
            self._outage.database_is_up()

    def _round(self) -> float:
        self._note_details()
        self._loop.rest(settings().lease_seconds / 3)
        self.watch()
        if self._leads:
            roll_up(seconds=ROLL_UP_SECONDS)
        if not self._outage.patience:
            self._loop.pool.close()  # only the leader and its deputy need to keep a connection
        return 0

    def _look(self) -> None:
        with reading() as db:
            everyone = live_processes(db, BEAT) + live_processes(db, WORKER)
            # A beat if there is one, and otherwise a worker. One that cron starts is mostly not running.
            candidates = [each.id for each in everyone if not any(map(each.details.get, ("crontab", "quarantine")))]
            listed = self.lease.id in candidates or self.lease.details.get("crontab")
            if listed or not (candidates or self._outage.patience):
                self._outage.patience = {0: self.grace, 1: 2 * self.grace}.get(_rank(self.lease.id, candidates))
                self._outage.recipients = alert_recipients(db) if self._outage.patience else []
        if self._outage.patience:
            probe_database()
        # If its own lease has yet to be renewed, so may the others'.
        if listed and candidates[:1] in ([], [self.lease.id]):
            with current_host().context():
                findings = list(filter(current_host().confirms, other_findings()))
            with transaction() as db:
                reconcile(db, findings, self._outage.recipients, grace=self.grace)
            send_notices()
            self._leads = True

    def _note_details(self) -> None:
        if self.lease.kind == WORKER and time.monotonic() - self._details_noted >= DETAILS_SECONDS:
            self._details_noted = time.monotonic()
            with current_host().context():
                self.lease.details.update(current_host().worker_details())


def _rank(me: str, candidates: list[str]) -> int:
    """0 for the leader. 1 for its deputy, on another host, in case the leader's goes down with the database."""
    if not candidates or candidates[0] == me:
        return 0
    elsewhere = [each for each in candidates if each.partition(":")[0] != candidates[0].partition(":")[0]]
    return 1 if elsewhere[:1] == [me] else 2
