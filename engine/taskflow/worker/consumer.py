"""The Dramatiq consumer. Each round stores what has ended and claims what is next, in one commit."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

import dramatiq
from sqlalchemy import select

from taskflow.admission.limits import note_starts
from taskflow.database import reading, transaction
from taskflow.database.errors import affects_every_row
from taskflow.database.service_loop import ServiceLoop
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.middleware import KEPT_FROM_STARTING, message_for
from taskflow.ledger.claiming import unclaim
from taskflow.ledger.claims import CLAIM_COLUMNS, Claim, Ending, Outcome
from taskflow.ledger.tables import RUNNING, runs, state_is, stopping
from taskflow.ledger.transitions import mark_stopped
from taskflow.worker.ahead import AHEAD_SECONDS, ROUND_SECONDS, Ahead
from taskflow.worker.feed import Claimer, Feed
from taskflow.worker.leaked_locks import release_all_locks
from taskflow.worker.monitor import Monitor
from taskflow.worker.outcomes import store
from taskflow.worker.unstored import Unstored

REST_SECONDS = 0.25
AUDIT_SECONDS = 10
SHUTDOWN = Outcome(Ending.HANDED_BACK, "The worker shut down before the job had finished.")


class LedgerConsumer(dramatiq.Consumer):
    def __init__(
        self,
        monitor: Monitor,
        feed: Feed,
        ahead: Ahead,
        unstored: Unstored,
        *,
        threads: int,
        may_claim: Callable[[], bool],
        deliver: Callable[[dramatiq.MessageProxy], None],
    ) -> None:
        """`deliver` hands a message to Dramatiq's threads, from any thread."""
        self.loop = ServiceLoop("claim runs or store their outcomes", plan_once=True)
        self._monitor = monitor
        self._feed = feed
        self._ahead = ahead
        self._unstored = unstored
        self._threads = threads
        self._may_claim = may_claim
        self._deliver = deliver
        #: Claimed ahead, and now to go back.
        self._unwanted: deque[Claim] = deque()
        #: Held while a run is neither among those that wait for a thread, nor among those that have one.
        self._moving = threading.Lock()
        self._rest = self._audit_at = 0.0

    @property
    def holds_runs(self) -> bool:
        """Whether it has any that have not started."""
        return bool(self._ahead or self._unwanted)

    def __next__(self) -> None:
        self.loop.rest(self._rest)
        self._rest = self.loop.perform(self.round)

    def ack(self, message: dramatiq.MessageProxy) -> None:
        """Dramatiq calls this in the job's thread, once the job and all middleware have returned."""
        attempt: Attempt = message.args[0]
        if attempt.interrupted:
            release_all_locks()
        if attempt.outcome is None:
            attempt.end(KEPT_FROM_STARTING)
        self._ahead.note(attempt)
        self._start_one_held()  # first, so that no round takes this thread for free
        self._monitor.remove(attempt)
        if self._ahead.is_low():
            self.loop.wake()

    nack = ack

    def requeue(self, messages: Iterable[dramatiq.MessageProxy]) -> None:
        for message in messages:
            message.args[0].end(SHUTDOWN)
            self.ack(message)

    def round(self) -> float:
        # A round that fails may have committed claims whose answer never arrived, so an audit follows it.
        audit_at, self._audit_at = self._audit_at, 0.0
        if time.monotonic() >= audit_at:
            self._audit()
            audit_at = time.monotonic() + AUDIT_SECONDS
        self._unstored.store_those_apart()
        self.hand_back_held(every=not self._may_claim())
        # In this order, a free thread is never given a run before the outcome of its last one is stored.
        with self._moving:
            busy = [attempt.claim for attempt in self._monitor.attempts] + self._ahead.claims()
        ended = self._unstored.batch()
        claimer = self._feed.choose(busy) if self._may_claim() else None
        if ended or claimer:
            self._exchange(ended, claimer)
        while len(self._monitor.attempts) < self._threads and self._start_one_held():
            pass
        self._audit_at = audit_at
        if claimer and self._feed.has_more() and self._ahead.is_low():
            return 0
        return AHEAD_SECONDS if self.holds_runs else REST_SECONDS

    def hand_back_held(self, *, every: bool) -> None:
        """Undo the claims that have waited too long for a thread, or else every one."""
        with self._ahead.giving_up(every=every) as given_up:
            self._unwanted += given_up
            if not (claims := list(self._unwanted.copy())):
                return
            # The keeper may have undone one, and a round claimed it again. The ledger cannot tell the two apart.
            wanted = self._wanted()
            with transaction() as db:
                unwanted = [claim for claim in claims if (claim.run_id, claim.attempt) not in wanted]
                locked = unclaim(db, unwanted, self._monitor.lease.id)
        for claim in (each for each in claims if each.run_id not in locked):
            with suppress(ValueError):  # a stand-in may have been at it too
                self._unwanted.remove(claim)

    def _exchange(self, ended: list[Attempt], claimer: Claimer | None) -> None:
        began = time.monotonic()
        try:
            with self._ahead.claiming() as hold, transaction() as db:
                states = store(db, ended)
                at_once, ahead = claimer(db, not ended) if claimer else ([], [])
                note_starts(db, at_once)
                hold(ahead)
        except Exception as error:
            if not ended or affects_every_row(error):
                raise
            self._unstored.set_apart(ended)
            self.loop.wake()
            return
        is_fresh = time.monotonic() - began < ROUND_SECONDS  # or else the process may have been frozen, and replaced
        if attempts := [Attempt(claim, self._on_end, is_fresh=is_fresh) for claim in at_once]:
            self._monitor.add(*attempts)
        for attempt in attempts:
            self._deliver(message_for(attempt))
        for attempt, state in zip(ended, states, strict=True):
            self._unstored.stored(attempt, state)

    def _start_one_held(self) -> bool:
        if self._ahead.has_held_too_long() or not self._may_claim():
            return False
        with self._moving:
            while (taken := self._ahead.take()) and not taken[1]:
                self._unwanted.append(taken[0])
            if not taken:
                return False
            self._monitor.add(attempt := Attempt(taken[0], self._on_end, is_fresh=True))
        self._deliver(message_for(attempt))
        return True

    def _on_end(self, attempt: Attempt) -> None:
        self._unstored.add(attempt)
        if attempt.interrupted:  # its thread may not be free for a while
            self.loop.wake()

    def _wanted(self) -> set[tuple[int, int]]:
        """The attempts that have started here, or are to."""
        with self._moving:
            held = self._ahead.claims()
            begun = [each.claim for each in (*self._monitor.attempts, *self._unstored.attempts())]
        return {(claim.run_id, claim.attempt) for claim in (*held, *begun)}

    def _audit(self) -> None:
        """Let go of what the ledger holds in this process's name, and this process knows nothing of."""
        me = self._monitor.lease.id
        known = self._wanted() | {(claim.run_id, claim.attempt) for claim in self._unwanted.copy()}
        with reading() as db:
            claimed = db.execute(select(*CLAIM_COLUMNS).where(state_is(RUNNING), runs.c.worker == me)).all()
            ended = db.execute(select(stopping.c.run_id, stopping.c.attempt).where(stopping.c.worker == me)).all()
        for run_id, attempt in {*map(tuple, ended)} - known:
            with transaction() as db:
                mark_stopped(db, run_id, attempt)
        for claim in (Claim._make(row) for row in claimed if (row.id, row.attempt) not in known):
            Attempt(claim, self._on_end).end(Outcome(Ending.HANDED_BACK, "The connection broke as it was claimed."))
