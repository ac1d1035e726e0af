"""The middleware that ties a Dramatiq worker process to the ledger, from boot to shutdown."""

import logging
import multiprocessing
import os
import signal
import socket
import time
from types import FrameType
from typing import Any

import dramatiq
from sqlalchemy import ColumnElement, exists, or_, select
from sqlalchemy.orm import Session

from shared.database import reading
from shared.operations.watcher import Watcher
from shared.queue import broker
from shared.queue.attempt import UNWIND_SECONDS
from shared.queue.backlog import DUE, any_run
from shared.queue.jobs import known_jobs
from shared.queue.keeper import Keeper
from shared.queue.leases import ABANDONED, WORKER, Lease, live_processes
from shared.queue.publisher import flush_publisher
from shared.queue.switches import NOT_SWITCHED_OFF
from shared.queue.tables import QUEUED, RUNNING, runs, state_is
from shared.schema import db_now
from workers.consumer import LedgerConsumer

log = logging.getLogger(__name__)
#: Set by `queue:work --stop-when-empty`, to the Unix time from which an empty queue ends the worker.
STOP_WHEN_EMPTY = "TASKFLOW_STOP_WHEN_EMPTY"


class Lifecycle(dramatiq.Middleware):
    def before_worker_boot(self, _broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        # Dramatiq would apply --queues to the one queue that it sees; the consumer applies it to the real ones.
        named = ",".join(worker.consumer_whitelist or ()).lower().replace(",", " ").split()
        worker.consumer_whitelist = None
        details: dict[str, Any] = {
            "threads": worker.worker_threads,
            "queues": sorted(named) or None,
            "jobs": sorted(known_jobs()),
        }
        self._launcher = os.getppid()
        self._family = details["family"] = f"{socket.gethostname()}:{self._launcher}"
        self._ask_ledger_at = 0.0
        self.keeper = Keeper(Lease(WORKER, details), on_tick=self._supervise)
        self.consumer = broker.consumer = LedgerConsumer(self.keeper, threads=worker.worker_threads, queues=named)
        self._stop_when_empty = float(os.environ.pop(STOP_WHEN_EMPTY, "inf"))
        self._signalled = False
        self._stop_dramatiq = signal.getsignal(signal.SIGTERM)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        self.keeper.start()
        Watcher(self.keeper.lease).start()

    def before_worker_shutdown(self, _broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        self.consumer.draining = True

    def after_worker_shutdown(self, _broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        self._leave()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """A signal to the process group arrives twice, and Dramatiq would kill the jobs on the second."""
        self.consumer.draining = True
        if not self._signalled and callable(self._stop_dramatiq):
            self._signalled = True
            self._stop_dramatiq(number, frame)

    def _leave(self) -> None:
        self.consumer.hand_back()
        unwound = time.monotonic() + UNWIND_SECONDS
        while time.monotonic() < unwound and len(self._stuck_for(UNWIND_SECONDS)) < len(self.keeper.attempts):
            time.sleep(0.05)
        self.keeper.stop()
        flush_publisher()

    def _supervise(self) -> None:
        if self.consumer.draining:
            self.keeper.lease.details["draining"] = True
        if self._signalled:
            # Dramatiq would wait out its whole grace period for threads whose attempts are long over.
            if (stuck := self._stuck_for(UNWIND_SECONDS)) and len(stuck) == len(self.keeper.attempts):
                self._leave()
                os._exit(0)
        elif os.getppid() != self._launcher:
            os.kill(os.getpid(), signal.SIGTERM)
        elif self.consumer.draining:
            pass  # the parent has been asked, and its signal is on the way
        elif (stuck := self._stuck_for(self.keeper.lease.seconds)) and self._worth_restarting(len(stuck)):
            log.error("Run %d ignores its interruption. The workers restart once their other jobs end.", stuck[0])
            self._ask_parent(signal.SIGHUP)
        elif time.time() >= self._stop_when_empty and self._nothing_left():
            self._ask_parent(signal.SIGTERM)

    def _stuck_for(self, seconds: float) -> list[int]:
        limit = time.monotonic() - seconds
        return [each.id for each in self.keeper.attempts.copy() if each.interrupted_at and each.interrupted_at < limit]

    def _ask_parent(self, number: signal.Signals) -> None:
        """Dramatiq's parent drains all its children on either signal, and starts itself anew on SIGHUP."""
        self.consumer.draining = True
        parent = multiprocessing.parent_process()
        os.kill(parent.pid if parent and parent.pid else os.getpid(), number)

    def _worth_restarting(self, stuck: int) -> bool:
        """A restart stops all the parent's children, so while threads are left it waits for long jobs to end."""
        if 2 * stuck >= self.consumer.threads:
            return True
        if time.monotonic() < self._ask_ledger_at:
            return False
        self._ask_ledger_at = time.monotonic() + 1
        with reading() as db:
            return not any_run(
                db, self._running_in_family(db), runs.c.started_at < db_now(-self.keeper.lease.seconds / 2)
            )

    def _nothing_left(self) -> bool:
        if not self.consumer.idle:
            return False
        soon = DUE | ((runs.c.failures > 0) & (runs.c.run_at <= db_now(60)))
        waiting = state_is(QUEUED) & soon & NOT_SWITCHED_OFF & runs.c.job.in_(known_jobs()) & self.consumer.feed.served
        with reading() as db:
            # One statement, so that a run cannot slip from one state to the other unseen.
            return not db.scalar(
                select(or_(*(exists().where(each) for each in (waiting, ABANDONED, self._running_in_family(db)))))
            )

    def _running_in_family(self, db: Session) -> ColumnElement[bool]:
        family = [each.id for each in live_processes(db, WORKER) if each.details.get("family") == self._family]
        return state_is(RUNNING) & runs.c.worker.in_(family)
