"""The sweep, which every worker process makes a few times a second, with no leader.

It rescues the runs of dead workers, admits those that waited at a gate, and publishes whatever may start.
"""

import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any

from sqlalchemy import Row, bindparam, select, tuple_
from sqlalchemy.orm import Session

from shared.database import reading, transaction
from shared.queue.backlog import waiting_queues
from shared.queue.jobs import known_jobs
from shared.queue.leases import Lease, anything_expired, rescue_expired
from shared.queue.limits import admit, gate_older_runs, hold_stranded, open_gates
from shared.queue.redis_queue import Message
from shared.queue.switches import paused_queues
from shared.queue.tables import HAS_LOST_A_WORKER, QUEUED, runs, state_is
from workers.feed import Feed

log = logging.getLogger(__name__)
INTERVAL_SECONDS = 0.25
RESCUE_INTERVAL_SECONDS = 0.5
PAGE = 200
MAX_PAGES = 50


class Sweeper:
    def __init__(self, feed: Feed, lease: Lease) -> None:
        self.feed = feed
        self.lease = lease
        #: The runs that have lost a worker and may start again, as of the last sweep.
        self.lost: list[Row[*tuple[Any, ...]]] = []
        self.due_at = 0.0
        self._rested_at = 0.0
        self._rescue_at = self._mend_at = 0.0
        waiting = state_is(QUEUED) & feed.startable
        self._head = (
            select(runs.c.id, runs.c.queue, runs.c.run_at)
            .where(waiting, runs.c.queue == bindparam("queue"), ~runs.c.lost)
            .order_by(runs.c.run_at, runs.c.id)
            .limit(PAGE)
        )
        self._lost = (
            select(runs.c.id, runs.c.queue, (runs.c.failures + 1 >= runs.c.tries).label("last_try"))
            .where(waiting, HAS_LOST_A_WORKER, feed.served)
            .order_by(runs.c.run_at)
            .limit(PAGE)
        )

    def hurry(self) -> None:
        self.due_at = min(self.due_at, self._rested_at)

    def sweep(self) -> None:
        began = time.monotonic()
        self._rescue()
        self._mend_gates()
        with reading() as db:
            waiting = set(filter(self.feed.serves, waiting_queues(db)))
            self.feed.paused = paused_queues(db) if waiting else set()
            waiting -= self.feed.paused
            self.lost = list(db.execute(self._lost)) if waiting else []
            gates = open_gates(db, self.feed.served) if waiting else {}
            for queue in waiting:
                self._publish_head(db, queue)
        self.admit(gates)
        # However large the backlog, sweeping it takes a small share of the worker's time.
        now = time.monotonic()
        self._rested_at = now + min(10 * (now - began), 2)
        self.due_at = max(now + INTERVAL_SECONDS, self._rested_at)

    def admit(self, gates: Mapping[str, Iterable[str]]) -> None:
        for name, of_job in gates.items():
            with transaction() as db:
                admitted = admit(db, known_jobs()[name], of_job, self.feed.served)
            self.feed.publish(admitted, ring=True)

    def _mend_gates(self) -> None:
        if time.monotonic() >= self._mend_at:
            self._mend_at = time.monotonic() + self.lease.seconds / 3
            hold_stranded()
            if gate_older_runs():
                self._mend_at = 0.0

    def _rescue(self) -> None:
        if time.monotonic() < self._rescue_at or not self.lease.may_judge:
            return
        self._rescue_at = time.monotonic() + RESCUE_INTERVAL_SECONDS
        with reading() as db:
            if not anything_expired(db):
                return
        with transaction() as db:
            # Asked again, because getting the transaction may have meant waiting out an outage.
            db.connection()
            rescued = rescue_expired(db) if self.lease.may_judge else []
        for claim in rescued:
            fields = {"run_id": claim.run_id, "job": claim.job, "attempt": claim.attempt}
            log.warning("Ended an attempt whose worker was lost.", extra={"fields": fields})

    def _publish_head(self, db: Session, queue: str) -> None:
        """Make sure that Redis has the runs whose turn is next, and read on for as long as it lacks most.

        So a message that was lost, or never sent, is there before it is needed, and a backlog costs nothing.
        """
        page = self._head
        for _ in range(MAX_PAGES):
            messages = list(map(Message._make, db.connection().execute(page, {"queue": queue}).all()))
            # No bell: a worker that lacks the job would hear it first, and drop the message again.
            if self.feed.publish(messages, ring=False, first_in_line=page is self._head) <= PAGE // 2:
                return
            last = messages[-1]
            page = self._head.where(tuple_(runs.c.run_at, runs.c.id) > (last.run_at, last.run_id))
