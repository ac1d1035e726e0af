"""The Dramatiq consumer. Each round stores what has ended and claims for the free threads, in one commit."""

import logging
import threading
import time
from collections import deque
from collections.abc import Collection, Iterable

import dramatiq
from sqlalchemy import Connection, select

from shared.database import engine, reading, transaction
from shared.queue.attempt import Attempt
from shared.queue.broker import LEDGER
from shared.queue.executor import log_ending, store
from shared.queue.keeper import Keeper
from shared.queue.ledger import CLAIM_COLUMNS, Claim, Ending, Outcome, end_attempt
from shared.queue.limits import note_starts
from shared.queue.redis_queue import HELD
from shared.queue.tables import RUNNING, runs, state_is
from shared.trouble import Trouble
from workers.feed import Feed, Offer
from workers.sweeper import Sweeper

log = logging.getLogger(__name__)
#: A worker with several threads keeps one from this queue, whose runs are long.
SLOW_QUEUE = "exports"
RETRY_SECONDS = 0.5
AUDIT_SECONDS = 10
SHUTDOWN = Outcome(Ending.HANDED_BACK, "The worker shut down before the job had finished.")


class LedgerConsumer(dramatiq.Consumer):
    def __init__(self, keeper: Keeper, *, threads: int, queues: Collection[str]) -> None:
        self.keeper = keeper
        self.threads = threads
        self.feed = Feed(keeper.lease.id, queues)
        self.sweeper = Sweeper(self.feed, keeper.lease)
        #: Once set, nothing more is claimed.
        self.draining = False
        #: Held while the ledger and this process may disagree on what it is running.
        self._round_lock = threading.Lock()
        self._claimed: deque[Attempt] = deque()
        self._ended: deque[Attempt] = deque()
        self._rung: set[str] = set()
        self._wake = threading.Event()
        self._connection: Connection | None = None
        self._audit_at = 0.0
        self._trouble = Trouble(log, "use the ledger")
        self.feed.listen(self._ring)

    @property
    def idle(self) -> bool:
        return not self.keeper.attempts and not self._ended

    def __next__(self) -> dramatiq.MessageProxy | None:
        if not self._claimed:
            self._wake.wait(0.1 if self.draining else max(self.sweeper.due_at - time.monotonic(), 0))
            self._wake.clear()
            self._try_round()
        if not self._claimed:
            return None
        attempt = self._claimed.popleft()
        options = {"run_id": attempt.id, "queue": attempt.claim.queue}
        message_id = f"{attempt.id}.{attempt.attempt}"
        return dramatiq.MessageProxy(dramatiq.Message(LEDGER, attempt.claim.job, (attempt,), {}, options, message_id))

    def ack(self, message: dramatiq.MessageProxy) -> None:
        attempt: Attempt = message.args[0]
        if attempt.outcome is None:
            attempt.end(Outcome(Ending.SKIPPED, "Dramatiq middleware kept the job from starting."))
        self.keeper.attempts.discard(attempt)
        self._wake.set()

    nack = ack

    def requeue(self, messages: Iterable[dramatiq.MessageProxy]) -> None:
        for message in messages:
            message.args[0].end(SHUTDOWN)
            self.ack(message)

    def hand_back(self) -> None:
        """End what is still running, and store every outcome, waiting out an outage of up to a lease."""
        self.draining = True
        for attempt in self.keeper.attempts.copy():
            attempt.end(SHUTDOWN)
        give_up = time.monotonic() + self.keeper.lease.seconds
        while not self._try_round() and time.monotonic() < give_up:
            pass

    def _ring(self, name: str) -> None:
        self._rung.add(name)
        self._wake.set()

    def _on_end(self, attempt: Attempt) -> None:
        self._ended.append(attempt)
        if attempt.interrupted_at:  # its thread may not be free for a while
            self._wake.set()

    def _try_round(self) -> bool:
        try:
            with self._round_lock:
                self._round()
        except Exception as error:
            self._trouble.failed(error)
            self._audit_at = 0.0
            time.sleep(RETRY_SECONDS)
            self._wake.set()
            return False
        self._trouble.succeeded()
        return True

    def _round(self) -> None:
        while self._rung:
            if (name := self._rung.pop()) == HELD:
                self.sweeper.hurry()
            else:
                self.feed.notice([name])
        if time.monotonic() >= self._audit_at:
            self._audit()
        if not self.draining and time.monotonic() >= self.sweeper.due_at:
            self.sweeper.sweep()
        # In this order, a thread is never given a run before the outcome of its last one is stored.
        busy = [attempt.claim for attempt in self.keeper.attempts.copy()]
        ended = list(self._ended.copy())
        offer = self._choose(busy) if not self.draining and self.keeper.lease.fresh else None
        if ended or offer:
            self._exchange(ended, offer)

    def _choose(self, busy: list[Claim]) -> Offer | None:
        free = self.threads - len(busy)

        def room(queue: str) -> int:
            if queue != SLOW_QUEUE or self.threads == 1 or self.feed.only == {SLOW_QUEUE}:
                return free
            return min(free, self.threads - 1 - sum(claim.queue == SLOW_QUEUE for claim in busy))

        # Any run that has lost a worker may be what killed it. So such a run's last try never shares
        # a process with another, and the guilty one cannot use up the tries of the innocent.
        suspects = [claim for claim in busy if claim.lost]
        for run in self.sweeper.lost:
            apart = not suspects or not (run.last_try or any(claim.last_try for claim in suspects))
            if apart and room(run.queue) > 0:
                self.sweeper.lost.remove(run)
                return self.feed.offer_lost(run.id)
        return self.feed.offer(room)

    def _exchange(self, ended: list[Attempt], offer: Offer | None) -> None:
        # Kept, because the pool would test it first, which is a fifth of a round's trips to the database.
        self._connection = self._connection or engine().connect()
        with transaction(self._connection) as db:
            states = store(db, ended)
            claims = offer.claim(db) if offer else []
            note_starts(db, claims)
        for claim in claims:
            attempt = Attempt(claim, self._on_end)
            self.keeper.attempts.add(attempt)
            self._claimed.append(attempt)
        if offer:
            self.feed.settle(offer, claims)
            if len(self.keeper.attempts) < self.threads:
                self._wake.set()  # another queue may have more
        gates: dict[str, set[str]] = {}
        for state in states:
            attempt = self._ended.popleft()
            log_ending(attempt, state)
            if attempt.claim.gate:
                gates.setdefault(attempt.claim.job, set()).add(attempt.claim.gate)
            if attempt.claim.hooks and not self.feed.uses_redis:
                self.sweeper.hurry()
        if gates:
            self._wake.set()
            self.sweeper.admit(gates)

    def _audit(self) -> None:
        """Hand back any run whose claim was committed although its answer never arrived."""
        known = {(each.id, each.attempt) for each in (*self.keeper.attempts.copy(), *self._ended.copy())}
        with reading() as db:
            mine = db.execute(select(*CLAIM_COLUMNS).where(state_is(RUNNING), runs.c.worker == self.keeper.lease.id))
            unknown = [Claim._make(row) for row in mine if (row.id, row.attempt) not in known]
        for claim in unknown:
            with transaction() as db:
                end_attempt(db, claim, Outcome(Ending.HANDED_BACK, "The connection broke as the run was claimed."))
        self._audit_at = time.monotonic() + AUDIT_SECONDS
