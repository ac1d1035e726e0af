"""A worker process's upkeep, put together. Its parts share no thread and no connection, so none waits for another."""

import socket
import time
from collections.abc import Callable, Iterable, Mapping

import dramatiq
import psutil
from sqlalchemy import exists, select

from taskflow.database import transaction
from taskflow.database.service_loop import ServiceLoop
from taskflow.database.transactions import autocommit
from taskflow.hosting.logs.background import flush_log, log_blocked_for
from taskflow.jobs.attempt import UNWIND_SECONDS, Attempt
from taskflow.jobs.definition import known_jobs
from taskflow.jobs.tracing import flush_spans
from taskflow.ledger.backlog import TO_EXPIRE
from taskflow.ledger.leases import WORKER, Lease
from taskflow.ledger.messages.publisher import flush_publisher
from taskflow.ledger.messages.redis_queues import AT_A_GATE
from taskflow.ledger.transitions import EXPIRY_BATCH, expire
from taskflow.monitoring.watcher import Watcher
from taskflow.worker.ahead import Ahead
from taskflow.worker.consumer import SHUTDOWN, LedgerConsumer
from taskflow.worker.feed import QueueFeed
from taskflow.worker.keeper.descendants import descendants, kill_all
from taskflow.worker.monitor import Monitor
from taskflow.worker.redis_link import RedisLink
from taskflow.worker.rescue import ANYTHING_TO_RESCUE, rescue
from taskflow.worker.scope import Scope
from taskflow.worker.supervisor import News, Role
from taskflow.worker.suspects import SuspectFeed
from taskflow.worker.sweeper import Sweeper
from taskflow.worker.unstored import Unstored

RESCUE_SECONDS = 0.5
#: How long the first claim waits for every loop and the keeper to have their connections.
CONNECT_SECONDS = 5
QUARANTINE_IDLE_SECONDS = 2
_ANY_OVERDUE = select(ANYTHING_TO_RESCUE, exists().where(TO_EXPIRE))


class Upkeep:
    def __init__(self, role: Role, scope: Scope, deliver: Callable[[dramatiq.MessageProxy], None]) -> None:
        self.role = role
        self.scope = scope
        self.lease = Lease(WORKER, _details(role, scope))
        self.monitor = Monitor(self.lease, role.keeper, may_kill=True)
        self._redis = RedisLink()
        self._sweeper = Sweeper(
            scope, self._redis, on_work=self._notice, on_suspects=lambda: role.tell(News.NEEDS_QUARANTINE)
        )
        ahead = Ahead(role.keeper.shelf)
        self._queues = QueueFeed(self.lease.id, scope, self._redis, ahead)
        self._suspects = SuspectFeed(self.lease.id, scope) if role.quarantine else None
        self._unstored = Unstored(on_stored=self._sweeper.follow_up)
        self.consumer = LedgerConsumer(
            self.monitor,
            self._suspects or self._queues,
            ahead,
            self._unstored,
            threads=scope.threads,
            may_claim=self._may_claim,
            deliver=deliver,
        )
        self._loops = [self.monitor.loop, self.consumer.loop]
        self._stand_in: ServiceLoop | None = None
        self._connect_by: float | None = None

    @property
    def draining(self) -> bool:
        return "draining" in self.lease.details

    @property
    def idle(self) -> bool:
        return not (self.consumer.holds_runs or self.monitor.attempts or self._unstored)

    def start(self) -> None:
        if self.role.quarantine:
            return  # the process that asked for it does the rest
        rescuer = ServiceLoop("rescue or expire runs", plan_once=True)
        self._loops += [self._sweeper.loop, rescuer]
        rescuer.start(self._rescue)
        self._sweeper.loop.start(self._sweeper.round)
        self._redis.listen(lambda name: self._sweeper.hurry() if name == AT_A_GATE else self._notice({name: [0]}))
        Watcher(self.lease).start()

    def drain(self) -> None:
        """Claim nothing more."""
        self.lease.details["draining"] = True

    def stuck_for(self, seconds: float) -> list[Attempt]:
        """The attempts that were ended this long ago, and still have their thread."""
        limit = time.monotonic() - seconds
        return [each for each in self.monitor.attempts if each.ended_at and each.ended_at < limit]

    def cause_to_retire(self) -> str | None:
        """What is wrong with this process that only a new one can mend."""
        patience = self.lease.seconds
        long_ago = time.monotonic() - patience
        # Beside a long job it would stay for long, and such processes must not pile up.
        has_long_job = any(each.began < long_ago and not each.outcome for each in self.monitor.attempts)
        if (stuck := self.stuck_for(patience)) and not (self.role.crowded and has_long_job):
            return f"Run {stuck[0].id} ignores its interruption."
        if loop := next((each for each in self._loops if each.is_stuck(patience)), None):
            return f"This worker {loop.trouble(patience)}."
        return "The log cannot be written." if log_blocked_for() > patience else None

    def is_needed(self) -> bool:
        return not self._suspects or time.monotonic() - self._suspects.needed_at < QUARANTINE_IDLE_SECONDS

    def tend(self) -> None:
        """Say in the lease what keeps failing, and stand in for a consumer that can store no more."""
        patience = self.lease.seconds
        of_loops = filter(None, (each.trouble(patience) for each in self._loops))
        self.lease.details["troubles"] = [*of_loops, *self._unstored.troubles(patience)][:5]
        if self.consumer.loop.is_stuck(patience):
            self._start_stand_in()

    def leave(self) -> None:
        """Hand back what is still running, and store every outcome, waiting out an outage of up to a lease."""
        self.drain()
        for attempt in self.monitor.attempts:
            attempt.end(SHUTDOWN)
        stand_in, give_up = self._start_stand_in(), time.monotonic() + self.lease.seconds + UNWIND_SECONDS
        while time.monotonic() < give_up and (
            self._unstored
            or self.consumer.holds_runs
            or len(self.stuck_for(UNWIND_SECONDS)) < len(self.monitor.attempts)
        ):
            stand_in.wake()
            time.sleep(0.02)
        if self.monitor.attempts:
            kill_all(descendants(psutil.Process()))
        stand_in.stop()
        self.monitor.stop()
        with self.monitor.loop.pool.in_use():
            self.lease.release()
        flush_publisher()
        flush_spans()
        flush_log()

    def _start_stand_in(self) -> ServiceLoop:
        """It takes over the consumer's connection if it can, since jobs may have left no other."""
        if self._stand_in is None:
            self._stand_in = ServiceLoop("store the last outcomes")
            self._stand_in.pool = self.consumer.loop.pool
            self._stand_in.start(self._store_each)
        return self._stand_in

    def _store_each(self) -> float:
        self._unstored.set_apart(self._unstored.batch())
        self._unstored.store_those_apart()
        self.consumer.hand_back_held(every=True)
        return RESCUE_SECONDS

    def _rescue(self) -> float:
        with autocommit() as connection:
            any_abandoned, any_expired = connection.execute(_ANY_OVERDUE).one()
        if any_abandoned and rescue(lambda: self.lease.may_judge):
            self._sweeper.hurry()
        if any_expired:
            with transaction() as db:
                return 0 if expire(db) == EXPIRY_BATCH else RESCUE_SECONDS
        return RESCUE_SECONDS

    def _notice(self, queues: Mapping[str, Iterable[int]]) -> None:
        if self._queues.turns.notice(queues):
            self.consumer.loop.wake()

    def _may_claim(self) -> bool:
        """Jobs may use up the database's connections, so the upkeep gets its own first."""
        if self.draining or not self.lease.fresh:
            return False
        self._connect_by = self._connect_by or time.monotonic() + CONNECT_SECONDS
        if time.monotonic() < self._connect_by:
            others = [each for each in self._loops if each is not self.consumer.loop]
            if not (all(each.ready.is_set() for each in others) and self.role.keeper.is_connected()):
                return False
            self._connect_by = time.monotonic()
        return True


def _details(role: Role, scope: Scope) -> dict[str, object]:
    return {
        "threads": scope.threads,
        "queues": sorted(scope.queues) or None,
        "jobs": sorted(known_jobs()),
        "kept_from": scope.kept_from,
        "quarantine": role.quarantine,
        "launcher": f"{socket.gethostname()}:{role.launcher}",
        "troubles": [],
    }
