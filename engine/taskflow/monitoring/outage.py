"""Reporting that the database is down. It cannot keep that incident, so this works from memory."""

from contextlib import suppress

import redis

from taskflow import clock
from taskflow.hosting import settings
from taskflow.hosting.finding import Finding
from taskflow.ledger.messages.redis_queues import redis_queues
from taskflow.monitoring.alerts import failure_to_send

_REPORTER = "reports-the-outage"


class OutageReporter:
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
