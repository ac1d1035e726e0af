"""The part of a worker's Admit stage that wakes suspended runs."""

import math
import time
from collections import Counter

from taskflow.database.schema import among
from taskflow.jobs.attempt import Attempt
from taskflow.ledger.announcing import Queued
from taskflow.ledger.bookmarks import bookmarks
from taskflow.ledger.claims import Claim, Ending
from taskflow.ledger.tables import HOLDS, runs
from taskflow.ledger.waking import BATCH, OTHERS_HAVE_ENDED, TIME_IS_UP, wake, wake_after, wake_undos

GATHERERS_SECONDS = 0.5
#: Its code or its keys may be what a held run waits for. Any worker may claim one that it wakes, so it tries again.
HELD_SECONDS, HELD_TRIES = 5, 5


class Waker:
    def __init__(self) -> None:
        self._concerned: set[int] = set()
        self._undone: set[int] = set()
        self._gatherers_at = self._rested_at = 0.0
        self._held_at = 0.0
        self._tries: Counter[int] = Counter()

    def note(self, ended: Attempt) -> bool:
        """From any thread, once the outcome has committed. Returns whether there is news for `follow_up`."""
        if ended.outcome and ended.outcome.cause in HOLDS:
            self._tries[ended.id] = HELD_TRIES
        # A run's parts may have ended before it had suspended.
        has_news = self._note(ended.claim, bool(ended.outcome and ended.outcome.ending is Ending.SUSPENDED))
        for member in ended.claim.members or ():
            has_news |= self._note(member, False)
        return has_news

    def _note(self, claim: Claim, has_suspended: bool) -> bool:
        if claim.is_undo and claim.hook_of:
            self._undone.add(claim.hook_of)
        run_id = claim.run_id if has_suspended else claim.step_id and claim.parent_id
        if not run_id or run_id in self._concerned:
            return claim.is_undo
        self._concerned.add(run_id)
        return True

    def follow_up(self) -> Queued:
        if self._undone:
            return wake_undos([self._undone.pop() for _ in range(min(len(self._undone), BATCH))])
        if not self._concerned or (began := time.monotonic()) < self._rested_at:
            return []
        woken = wake_after([self._concerned.pop() for _ in range(min(len(self._concerned), BATCH))])
        # While thousands of parts end, asking after each would slow them all.
        self._rested_at = began + min(10 * (time.monotonic() - began), GATHERERS_SECONDS) * (not woken)
        return woken

    def due_at(self) -> float:
        return 0 if self._undone else self._rested_at if self._concerned else math.inf

    def sweep(self) -> Queued:
        """Finds what no worker was told of: a time, or a last part that was cancelled, lost or has expired."""
        marks = bookmarks()
        woken = [*wake(TIME_IS_UP & (runs.c.run_at >= marks.wakes_at))] if marks.has_come(marks.wakes_at) else []
        if marks.gathering and (began := time.monotonic()) >= self._gatherers_at:
            woken += wake(OTHERS_HAVE_ENDED & (runs.c.gathering >= marks.gathering))
            self._gatherers_at = began + max(GATHERERS_SECONDS, 20 * (time.monotonic() - began))
        if (marks.wakes_at or marks.gathering) and time.monotonic() >= self._held_at:
            woken += self._wake_held()
        return woken

    def _wake_held(self) -> Queued:
        """Those that this worker has not held itself."""
        began, tried = time.monotonic(), [run_id for run_id, times in dict(self._tries).items() if times >= HELD_TRIES]
        woken = wake(runs.c.cause.in_(HOLDS) & ~among(runs.c.id, "tried", tried))
        self._tries.update(run.id for run in woken)
        self._held_at = began + max(HELD_SECONDS, 100 * (time.monotonic() - began))
        return woken
