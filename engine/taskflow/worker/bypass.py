"""Short runs that no limit holds back go from their lines straight to a claim, while nothing admitted is due first.

Those are fair runs and full batches. They would be admitted only to be claimed next, which nearly doubles a fair run's
cost, and lets only one worker at a time claim a line's batches. Admission takes over once the queue has a backlog of
other runs whose priority is as high, or no more can be taken this way.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence

from sqlalchemy.orm import Session

from taskflow.jobs.definition import known_jobs
from taskflow.ledger.batches import batch_after
from taskflow.ledger.bookmarks import bookmarks
from taskflow.ledger.circling import Circle
from taskflow.ledger.claims import Claim
from taskflow.worker.prefetch import Prefetch

#: If it has not been used for this long, admission works as usual again.
RECENT_SECONDS = 0.25


class Bypass:
    def __init__(self, worker: str, prefetch: Prefetch, serves: Callable[[str], bool]) -> None:
        #: Called when admission has to take over.
        self.on_close: Callable[[], None] = lambda: None
        #: For each queue that has one, a run of the job that it is for.
        self.queues: dict[str, Claim] = {}
        self._worker, self._prefetch = worker, prefetch
        fair = (job for job in known_jobs().values() if job.policies.is_only_fair)
        self._circles = {job.name: Circle(job.name, job.signature.shape, serves) for job in fair}
        batched = (job for job in known_jobs().values() if job.policies.is_only_batched)
        self._batch_sizes = {job.name: size for job in batched if (size := job.policies.batch)}
        self._used_at: dict[str, float] = {}
        self._keys: set[tuple[str, str | None]] = set()
        self._newcomers: list[Claim] = []

    def is_in_use(self, job: str) -> bool:
        """From any thread."""
        return time.monotonic() - self._used_at.get(job, -math.inf) < RECENT_SECONDS

    def note_turns(self, claims: Iterable[Claim]) -> None:
        """These show which jobs' turn it is in their queues."""
        if self._circles or self._batch_sizes:
            theirs = (each for each in claims if each.members or (each.gate and each.job in self._circles))
            for latest in {(each.queue, each.priority): each for each in theirs}.values():
                if self._may_follow(latest) and latest.priority >= self.queues.get(latest.queue, latest).priority:
                    self.queues[latest.queue] = latest

    def claim_batch(self, db: Session, queue: str) -> list[Claim]:
        """The next, if it is full. Either way of taking runs closes it, until `note_turns` is told of one of them."""
        last = self.queues.pop(queue)
        size, shape = self._batch_sizes[last.job], known_jobs()[last.job].signature.shape
        if not (batch := batch_after(db, last, self._worker, size=size, shape=shape)):
            self._close(last.job)
            return []
        self._used_at[last.job] = time.monotonic()
        return [batch]

    def lock_next(self, db: Session, queue: str, most: int) -> list[Claim]:
        """Fair runs, in the order of their turns."""
        like = self.queues.pop(queue)
        priorities = [it.priority for it in bookmarks().due_lanes() if it.queue == queue and it.awaits_limit]
        is_open = priorities == [like.priority] and self._may_follow(like)
        found = self._circles[like.job].lock_next(db, like.gate or "", queue, like.priority, most) if is_open else []
        if not found:
            self._close(like.job)
        return found

    def note_served(self, claims: Sequence[Claim]) -> None:
        job, before = (last := claims[-1]).job, self._keys
        self._circles[job].note_served(last)
        self._used_at[job] = time.monotonic()
        is_the_same_job = any(its == job for its, _ in before)
        firsts = {(job, each.keys): each for each in reversed(claims)}
        # Only a round that has been past some key twice shows that a key which it lacks had no run.
        self._keys = set(firsts) if len(firsts) < len(claims) else set()
        self._newcomers = [each for key, each in firsts.items() if key not in before] if is_the_same_job else []

    def take_newcomers(self) -> list[Claim]:
        """The first runs of the keys that have just come, which should not wait for all that was prefetched before."""
        newcomers, self._newcomers = self._newcomers, []
        return newcomers

    def _may_follow(self, claim: Claim) -> bool:
        if claim.members:
            return self._prefetch.is_short(claim.job) and len(claim.members) + 1 == self._batch_sizes.get(claim.job)
        return bool(self._prefetch.pace_of(claim.job))

    def _close(self, job: str) -> None:
        if self._used_at.pop(job, None):
            self.on_close()
