"""A worker process, put together. Its service loops share no thread, so one that is stuck stops no other."""

import socket
import time
from collections.abc import Callable

import psutil

from taskflow.database import transaction
from taskflow.database.service_loop import ServiceLoop
from taskflow.hosting.logs.background import flush_log, log_blocked_for
from taskflow.jobs.attempt import UNWIND_SECONDS, Attempt
from taskflow.jobs.tracing import flush_telemetry
from taskflow.ledger.bookmarks import Recheck, bookmarks
from taskflow.ledger.leases import WORKER, Lease
from taskflow.ledger.messages.publisher import flush_publisher
from taskflow.ledger.messages.redis_queues import AT_A_GATE
from taskflow.ledger.starts import mend_sums
from taskflow.ledger.tables import runs
from taskflow.ledger.transitions import EXPIRY_BATCH, expire
from taskflow.monitoring.watcher import Watcher
from taskflow.worker.claimer import Claimer
from taskflow.worker.completer import BATCH
from taskflow.worker.connections import SpareConnections, trouble
from taskflow.worker.discovery import new_names
from taskflow.worker.keeper.descendants import descendants, kill_all
from taskflow.worker.monitor import Monitor
from taskflow.worker.pipeline import Pipeline
from taskflow.worker.prefetch import Prefetch
from taskflow.worker.redis_link import RedisLink
from taskflow.worker.rescue import anything_to_rescue, rescue
from taskflow.worker.runners import shut_down
from taskflow.worker.runners.choosing import Runners
from taskflow.worker.scope import Scope
from taskflow.worker.supervisor import Role
from taskflow.worker.sweeper import Sweeper

RESCUE_SECONDS = 0.5
MEND_SECONDS = 120
#: How long the first claim waits for every loop and the keeper to have their connections.
CONNECT_SECONDS = 5


class WorkerProcess:
    def __init__(self, role: Role, scope: Scope, runners: Runners) -> None:
        self.role = role
        self.scope = scope
        self.lease = Lease(WORKER, scope.details() | {"launcher": f"{socket.gethostname()}:{role.launcher}"})
        self.monitor = Monitor(self.lease, role.keeper, may_kill=True)
        self._redis, prefetch = RedisLink(), Prefetch(role.keeper.unstarted)
        self.runners = runners
        sweeper, claimer = Sweeper(scope, self._redis), Claimer(self.lease.id, scope, self._redis, prefetch)
        self._pipeline = Pipeline(scope, sweeper, claimer, prefetch, runners, self.monitor, may_claim=self._may_claim)
        self._completer = self._pipeline.completer
        self._loops = [self.monitor.loop, self._pipeline.claiming]
        #: The claiming loop, or its stand-in.
        self._storing = self._pipeline.claiming
        self._connect_by: float | None = None
        self._has_booted = False
        self._spare = SpareConnections()
        self._new_jobs: list[str] = []
        self._without_a_lease = Recheck()
        self._mend_at = time.monotonic() + MEND_SECONDS

    @property
    def draining(self) -> bool:
        return "draining" in self.lease.details

    @property
    def idle(self) -> bool:
        """Not before its first sweep, which wakes the runs that are held."""
        busy = self._pipeline.prefetch or self.monitor.attempts or self._completer
        return self._pipeline.admitting.ready.is_set() and not busy

    def start(self) -> None:
        pipeline = self._pipeline
        self.runners.folder.settle(lambda: self.monitor.attempts)
        rescuing = ServiceLoop("rescue or expire runs", plan_once=True)
        self._loops += [pipeline.admitting, rescuing]
        rescuing.start(self._rescue)
        pipeline.admitting.start(pipeline.admit)
        self._redis.listen(lambda name: pipeline.hurry() if name == AT_A_GATE else pipeline.notice({name: [0]}))
        Watcher(self.lease).start()
        pipeline.claiming.start(pipeline.claim)

    def drain(self) -> None:
        """Claim nothing more."""
        self.lease.details["draining"] = True

    def stuck_for(self, seconds: float) -> list[Attempt]:
        """The attempts that were ended this long ago, and still have their thread."""
        limit = time.monotonic() - seconds
        here = self.monitor.attempts - self.runners.children.attempts  # a child is killed in its time
        return [each for each in here if each.ended_at and each.ended_at < limit]

    def cause_to_retire(self) -> str | None:
        """What is wrong with this process that only a new one can mend."""
        patience = self.lease.seconds
        if (stuck := self.stuck_for(patience)) and not self._would_pile_up():
            return f"Run {stuck[0].id} ignores its interruption."
        if any(each.ran_out_of_memory for each in self._loops):
            return "This worker's upkeep has met a MemoryError."
        if not self.runners.children.forker.is_alive():
            return "This worker's fork server has ended."
        if self._storing is not self._pipeline.claiming:  # its stand-in uses its pool, which hides that it is stuck
            return f"This worker cannot {self._pipeline.claiming.failures.doing}: that thread is stuck."
        if loop := next((each for each in self._loops if each.is_stuck(patience)), None):
            return f"This worker {loop.trouble(patience)}."
        return "The log cannot be written." if log_blocked_for() > patience else None

    def outgrown(self) -> str | None:
        """Why it is to be replaced for its size."""
        complaint = self.runners.memory.complaint
        return complaint if complaint and not self._would_pile_up() else None

    def outdated(self) -> str | None:
        """Why it is to be replaced for a job that it has not loaded."""
        is_due = self._new_jobs and not self._would_pile_up()
        return f"The job {self._new_jobs[0]} is new to this worker." if is_due else None

    def tend(self) -> None:
        """Say in the lease what keeps failing, and stand in for a claiming loop that can store no more."""
        patience = self.lease.seconds
        self.runners.memory.look()
        of_loops = filter(None, (each.trouble(patience) for each in self._loops))
        of_runners = filter(None, (self.runners.loop.tend(patience), self.runners.children.failures.lasting(patience)))
        of_jobs = filter(None, [trouble(patience)])
        self.lease.details["troubles"] = [*of_loops, *of_runners, *self._completer.troubles(patience), *of_jobs][:5]
        if self._storing.is_stuck(patience) and self._storing is self._pipeline.claiming:
            self.drain()
            self._storing = ServiceLoop("store the last outcomes")
            self._storing.pool = self._pipeline.claiming.pool  # with the limits that its statements need
            self._storing.start(self._pipeline.claim)

    def leave(self, after_the_last_run: Callable[[], None]) -> None:
        """Hand back what is still running, and store every outcome, waiting out an outage of up to a lease."""
        self.drain()
        for attempt in self.monitor.attempts:
            shut_down(attempt)
        give_up = time.monotonic() + self.lease.seconds + UNWIND_SECONDS
        while time.monotonic() < give_up and (
            self._completer
            or self._pipeline.prefetch
            or len(self.stuck_for(UNWIND_SECONDS)) < len(self.monitor.attempts)
        ):
            self._storing.wake()
            time.sleep(0.02)
        if self.monitor.attempts:
            kill_all(descendants(psutil.Process()))
        self._storing.stop()
        for attempt in self.monitor.attempts:  # its last round may have claimed some
            shut_down(attempt)
        if self._completer or self._pipeline.prefetch or not self._pipeline.audit_at:
            self._storing.perform(self._pipeline.claim)
        # An interrupted attempt is stored twice, and one may not go with the others.
        for _ in range(2 * len(self._completer.attempts()) // BATCH + 1):
            if self._completer:
                self._storing.perform(self._pipeline.claim)
        self.runners.children.forker.close()
        after_the_last_run()  # while the keeper still gets signs of life
        self.monitor.stop()
        with self.monitor.loop.pool.in_use():
            self.lease.release()
        flush_publisher()
        flush_telemetry()
        flush_log()

    def _would_pile_up(self) -> bool:
        """Beside a long job it would stay for long after its replacement, as others are doing already."""
        long_ago = time.monotonic() - self.lease.seconds
        return self.role.crowded and any(each.began < long_ago and not each.outcome for each in self.monitor.attempts)

    def _rescue(self) -> float:
        self._new_jobs = new_names()  # these two are here to spare them a loop of their own
        self._spare.give_back(is_busy=bool(self.monitor.attempts))
        if anything_to_rescue(self._without_a_lease) and rescue(lambda: self.lease.may_judge):
            self._pipeline.hurry()
            return 0
        if time.monotonic() >= self._mend_at:
            self._mend_at = time.monotonic() + MEND_SECONDS
            with transaction() as db:
                mend_sums(db)
        if (marks := bookmarks()).has_come(marks.expires_at):
            with transaction() as db:
                return 0 if expire(db, runs.c.expires_at >= marks.expires_at) == EXPIRY_BATCH else RESCUE_SECONDS
        return RESCUE_SECONDS

    def _may_claim(self) -> bool:
        return not self.draining and self.lease.fresh and not self.outgrown() and (self._has_booted or self._boots())

    def _boots(self) -> bool:
        """Jobs may use up the database's connections, so the service loops get theirs first."""
        if not self.runners.threads.is_ready():
            return False
        self._connect_by = self._connect_by or time.monotonic() + CONNECT_SECONDS
        others = [each for each in self._loops if each is not self._pipeline.claiming]
        are_connected = all(each.ready.is_set() for each in others) and self.role.keeper.is_connected()
        self._has_booted = are_connected or time.monotonic() >= self._connect_by
        return self._has_booted
