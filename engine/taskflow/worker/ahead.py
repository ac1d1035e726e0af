"""Runs that are claimed ahead of a free thread, so that short jobs share the cost of a round.

Such a run is `running` in the ledger, with the cause `AHEAD` until its start is recorded. If the process is lost
meanwhile, nobody knows whether it had started, so it pays no try.
"""

import time
from bisect import bisect
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from taskflow.admission.limits import limited_jobs
from taskflow.jobs.attempt import Attempt
from taskflow.ledger.claims import Claim
from taskflow.worker.keeper.shelf import Shelf

MAX_RUNS = 256
#: Another queue's run waits for up to two rounds. So for a while after it has served two queues, a process holds fewer.
MAX_WHEN_SHARED = 80
SHARED_SECONDS = 2
#: A job is short if its last attempt took less.
SHORT_SECONDS = 0.1
#: A process holds work for this long, and for two rounds.
AHEAD_SECONDS = 0.05
#: A run that has not started by then goes back to the queue.
HOLD_SECONDS = 0.2
#: What a round takes beyond this counts as held, since its runs may have been cancelled or paused meanwhile.
ROUND_SECONDS = 0.5


class Ahead:
    """Any thread may use it. Whoever takes a run out of it owns that run."""

    def __init__(self, shelf: Shelf, most: int = MAX_RUNS) -> None:
        self._shelf = shelf
        #: Each with the time from which it counts as held, and its place on the shelf.
        self._waiting: deque[tuple[Claim, float, int]] = deque()
        self._ends: deque[float] = deque(maxlen=most)
        self._short: set[str] = set()
        self._with_a_rate = limited_jobs(counting_starts=True)
        self._pace = 0
        self._last_queue: str | None = None
        self._shared_until = 0.0
        self._round_seconds = 0.0

    def __len__(self) -> int:
        return len(self._waiting)

    def claims(self) -> list[Claim]:
        return [claim for claim, _, _ in self._waiting.copy()]

    def note(self, ended: Attempt) -> None:
        now, claim = time.monotonic(), ended.claim
        if self._last_queue not in (None, claim.queue):
            self._shared_until = now + SHARED_SECONDS
        self._last_queue = claim.queue
        if now - ended.began > SHORT_SECONDS:
            self._short.discard(claim.job)
            return
        self._short.add(claim.job)
        if self.may_hold(claim):
            self._ends.append(now)

    def may_hold(self, claim: Claim) -> bool:
        """Only a first attempt can be undone without trace. The last must never be made twice, nor some late."""
        timed = claim.expires_at or claim.debounce_key or claim.job in self._with_a_rate
        return claim.job in self._short and claim.attempt == 1 and not claim.last_try and not timed

    def room(self) -> int:
        """How many more to claim now, going by how many have lately ended."""
        now, ends = time.monotonic(), list(self._ends.copy())
        lately = AHEAD_SECONDS + min(2 * self._round_seconds, HOLD_SECONDS / 2)
        most = MAX_WHEN_SHARED if now < self._shared_until else MAX_RUNS
        self._pace = min(len(ends) - bisect(ends, now - lately), most)
        return self._pace - len(self) if self.is_low() else 0

    def is_low(self) -> bool:
        return len(self._waiting) <= self._pace // 2

    def slow_down(self) -> None:
        """The next run needs a free thread."""
        self._ends.clear()

    @contextmanager
    def claiming(self) -> Iterator[Callable[[Sequence[Claim]], None]]:
        """Around a transaction. Give it the claims before they commit, after which the GIL may be gone for long."""
        began, shelved = time.monotonic(), list[tuple[Claim, int]]()

        def hold(claims: Sequence[Claim]) -> None:
            shelved.extend(zip(claims, self._shelf.put([claim.run_id for claim in claims]), strict=True))

        try:
            yield hold
        except BaseException:
            for _, place in shelved:
                self._shelf.clear(place)
            raise
        self._round_seconds = (now := time.monotonic()) - began
        self._waiting += [(claim, min(now, began + ROUND_SECONDS), place) for claim, place in shelved]

    def take(self) -> tuple[Claim, bool] | None:
        """The next run, and whether it may still start."""
        try:
            claim, since, place = self._waiting.popleft()
        except IndexError:
            return None
        self._shelf.clear(place)  # before the time is read, so that the keeper hands back none that starts
        return claim, time.monotonic() - since <= HOLD_SECONDS

    @contextmanager
    def giving_up(self, *, every: bool) -> Iterator[list[Claim]]:
        """Takes those held too long, or else every one. They stay on the shelf, in case the block loses the GIL."""
        taken = []
        with suppress(IndexError):
            while every or self.has_held_too_long():
                taken.append(self._waiting.popleft())
        try:
            yield [claim for claim, _, _ in taken]
        finally:
            for _, _, place in taken:
                self._shelf.clear(place)

    def has_held_too_long(self) -> bool:
        try:
            return time.monotonic() - self._waiting[0][1] > HOLD_SECONDS
        except IndexError:
            return False
