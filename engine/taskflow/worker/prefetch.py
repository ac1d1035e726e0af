"""Runs that are claimed ahead of a free thread, so that short jobs share the cost of a round.

Such a run is `running` and `prefetched` in the ledger until its start is recorded. If the process is lost meanwhile,
nobody knows whether it had started, so it shows an attempt and pays no try.
"""

import time
from bisect import bisect
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from taskflow.admission.starting import limited_jobs
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.definition import known_jobs
from taskflow.ledger.claims import Claim
from taskflow.ledger.start_window import START_SECONDS
from taskflow.worker.keeper.unstarted import Unstarted

#: With those that have threads, their outcomes still fit one commit.
MAX_RUNS = 900
#: Another queue's run waits for up to two rounds. So for a while after it has served two queues, a process holds fewer.
MAX_WHEN_SHARED = 80
SHARED_SECONDS = 2
#: A job is short if its last attempt took less.
SHORT_SECONDS = 0.1
#: A fair job's run sets the pace only if it is so many times shorter, since a new key waits behind what is held.
FAIR_SHORTER = 5
#: A process holds work for this long, and for two rounds.
AHEAD_SECONDS = 0.05
#: A run that has not started by then goes back to the queue.
HOLD_SECONDS = 0.2
#: A claim, its place among the unstarted, when its start window opened, and when it goes back.
_Held = tuple[Claim, int, float, float]


class Prefetch:
    """Any thread may use it. Whoever takes a run out of it owns that run."""

    def __init__(
        self,
        unstarted: Unstarted,
        *,
        most: int = MAX_RUNS,
        short_seconds: float = SHORT_SECONDS,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._unstarted = unstarted
        self._short_seconds = short_seconds
        self._clock = clock
        self._held: deque[_Held] = deque()
        self._ends: deque[float] = deque(maxlen=most)
        self._short: set[str] = set()
        self._counting_starts = limited_jobs(counting_starts=True)
        self._fair = {name for name, job in known_jobs().items() if job.policies.fair_key}
        self._pace = 0
        self._last_queue: str | None = None
        self._shared_until = self._round_seconds = 0.0

    def __len__(self) -> int:
        return len(self._held)

    def claims(self) -> list[Claim]:
        return [claim for claim, _, _, _ in self._held.copy()]

    # How many to hold.

    def note(self, ended: Attempt) -> None:
        now, claim = self._clock(), ended.claim
        if self._last_queue not in (None, claim.queue):
            self._shared_until = now + SHARED_SECONDS
        self._last_queue = claim.queue
        if (age := ended.age) > self._short_seconds:
            self._short.discard(claim.job)
            return
        self._short.add(claim.job)
        if self.may_hold(claim) and (claim.job not in self._fair or age <= self._short_seconds / FAIR_SHORTER):
            self._ends.append(now)

    def may_hold(self, claim: Claim) -> bool:
        """Only a first attempt can be released without trace. The last must never be made twice, nor some late."""
        timed = claim.expires_at or claim.debounce_key or claim.job in self._counting_starts
        return claim.job in self._short and claim.attempt == 1 and not claim.last_try and not timed

    def room(self) -> int:
        """How many more to claim now, going by how many have lately ended."""
        now, ends = self._clock(), list(self._ends.copy())
        lately = AHEAD_SECONDS + min(2 * self._round_seconds, HOLD_SECONDS / 2)
        most = MAX_WHEN_SHARED if now < self._shared_until else MAX_RUNS
        self._pace = min(len(ends) - bisect(ends, now - lately), most)
        return self._pace - len(self) if self.is_low() else 0

    def is_short(self, job: str) -> bool:
        return job in self._short

    def pace_of(self, job: str) -> int:
        """How many runs it would hold, if they were all of this job."""
        return self._pace if job in self._short and job not in self._counting_starts else 0

    def is_low(self) -> bool:
        return len(self._held) <= self._pace // 2

    def slow_down(self) -> None:
        """The next run needs a free thread."""
        self._ends.clear()

    # In and out.

    @contextmanager
    def filling(self) -> Iterator[Callable[[Sequence[Claim], float], None]]:
        """Around a transaction. Give it the claims before they commit, after which the GIL may be gone for long."""
        began = opened_at = self._clock()
        new: list[tuple[Claim, int]] = []

        def hold(claims: Sequence[Claim], asked_at: float) -> None:
            nonlocal opened_at
            opened_at = asked_at
            new.extend(zip(claims, self._unstarted.put([(it.run_id, it.token) for it in claims]), strict=True))

        try:
            yield hold
        except BaseException:
            for _, place in new:
                self._unstarted.clear(place)
            raise
        self._round_seconds = (now := self._clock()) - began
        until = min(now + HOLD_SECONDS, opened_at + START_SECONDS)
        self._held += [(claim, place, opened_at, until) for claim, place in new]

    def has_one(self, fits: Callable[[Claim], bool]) -> bool:
        """Whether the next run has room, and is not overdue."""
        try:
            return not self._is_overdue() and fits(self._held[0][0])
        except IndexError:
            return False

    def take(self, fits: Callable[[Claim], bool]) -> tuple[Claim, float] | None:
        """That run, and when its start window opened."""
        if not self.has_one(fits):
            return None
        try:
            claim, place, asked_at, _ = self._held.popleft()
        except IndexError:
            return None
        self._unstarted.clear(place)
        return claim, asked_at

    def put_first(self, claims: Collection[Claim]) -> None:
        """Those of these that it still holds."""
        ids = {each.run_id for each in claims}
        for held in [each for each in reversed(self._held.copy()) if each[0].run_id in ids] if ids else ():
            with suppress(ValueError):  # a thread has taken it
                self._held.remove(held)
                self._held.appendleft(held)

    @contextmanager
    def giving_up(self, *, every: bool) -> Iterator[list[Claim]]:
        """Takes those held too long, or else every one. The keeper knows of them until the block has ended."""
        taken = []
        with suppress(IndexError):
            while every or self._is_overdue():
                taken.append(self._held.popleft())
        try:
            yield [claim for claim, *_ in taken]
        finally:
            for _, place, *_ in taken:
                self._unstarted.clear(place)

    def _is_overdue(self) -> bool:
        return self._clock() > self._held[0][-1]
