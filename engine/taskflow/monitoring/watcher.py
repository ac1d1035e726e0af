"""The watcher: a thread in every worker and beat. One of them leads: it sends the alerts, and tallies the runs."""

import time
from contextlib import suppress

import psutil
import redis
from sqlalchemy.exc import DBAPIError

from taskflow import clock
from taskflow.database import OUTAGES, reading, transaction
from taskflow.database.errors import affects_every_row
from taskflow.database.service_loop import ServiceLoop
from taskflow.hosting import current_host, settings
from taskflow.hosting.extension import Finding
from taskflow.ledger.leases import BEAT, WORKER, Lease, live_processes
from taskflow.ledger.messages.redis_queues import redis_queues
from taskflow.ledger.probe import probe_database
from taskflow.ledger.tallies import roll_up
from taskflow.monitoring.alerts import alert_recipients, failure_to_send, reconcile, send_notices
from taskflow.monitoring.findings import database_finding, other_findings

DEADLINE_SECONDS = 30
DETAILS_SECONDS = 60
ROLL_UP_SECONDS = 2
_REPORTER = "reports-the-outage"


class Watcher:
    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        #: What a restart may take. Nothing that passes sooner is worth waking anyone.
        self.grace = 2 * settings().lease_seconds
        self._loop = ServiceLoop("watch for trouble", deadline=DEADLINE_SECONDS)
        self._details_noted = float("-inf")
        self._leads = False
        self._outage = _OutageReporter(lease.id)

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
            candidates = [each.id for each in everyone if not each.details.get("crontab")]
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
        # What `max_memory` is compared with, and rounded, since each change of a detail renews the lease.
        self.lease.details["memory"] = round(psutil.Process().memory_info().rss, -6)
        if self.lease.kind == WORKER:
            self.lease.details["max_memory"] = settings().worker_max_memory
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


class _OutageReporter:
    """The database cannot keep the incident of its own outage, so this works from memory."""

    def __init__(self, name: str) -> None:
        self.name = name
        #: Both as of the last good round: how long an outage must last before this process reports it, and to whom.
        self.patience: float | None = None
        self.recipients: list[str] = []
        self._finding: Finding | None = None
        self._since = clock.now()
        self._told: set[str] = set()

    def database_is_down(self, finding: Finding) -> None:
        if self._finding is None:
            self._since = clock.now()
        if self._finding is None or not self._told:
            self._finding = finding
        overdue = self.patience and (clock.now() - self._since).total_seconds() >= self.patience
        if overdue and (self._told or self._is_first()):
            untold = [each for each in self.recipients if each not in self._told]
            self._told |= {each for each in untold if self._tell(self._finding, each, recovered=False)}

    def database_is_up(self) -> None:
        if self._finding is None:
            return
        if settings().queue_connection == "redis":
            with suppress(redis.RedisError):
                redis_queues().client.delete(redis_queues().prefix + _REPORTER)
        self._told = {each for each in self._told if not self._tell(self._finding, each, recovered=True)}
        if not self._told:
            self._finding = None

    def _tell(self, finding: Finding, recipient: str, *, recovered: bool) -> bool:
        return failure_to_send(finding, self._since, recipient, recovered=recovered) is None

    def _is_first(self) -> bool:
        """Redis, if it is there, keeps the deputy from repeating what the leader has said."""
        if settings().queue_connection == "redis":
            with suppress(redis.RedisError):
                client, key = redis_queues().client, redis_queues().prefix + _REPORTER
                client.set(key, self.name, nx=True, ex=86400)
                return client.get(key) == self.name.encode()
        return True
