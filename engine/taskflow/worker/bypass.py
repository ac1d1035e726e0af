"""Short fair runs go from their lines straight to a claim, for as long as their queue has nothing else.

They would be admitted only to be claimed next, which nearly doubles their cost. The job's admission rests meanwhile. It
takes over once the queue has a backlog of other runs, or a run waits that cannot be taken this way.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence

from sqlalchemy.orm import Session

from taskflow.jobs.definition import known_jobs
from taskflow.ledger.bookmarks import bookmarks
from taskflow.ledger.circling import Circle
from taskflow.ledger.claims import Claim

#: If it has not been used for this long, admission works as usual again.
RECENT_SECONDS = 0.25


class Bypass:
    def __init__(self, pace_of: Callable[[str], int], serves: Callable[[str], bool]) -> None:
        #: Called when admission has to take over.
        self.on_close: Callable[[], None] = lambda: None
        #: For each queue that has one, a run of the job that it is for.
        self.queues: dict[str, Claim] = {}
        self._pace_of = pace_of
        fair = (job for job in known_jobs().values() if job.policies.is_only_fair)
        self._circles = {job.name: Circle(job.name, job.signature.shape, serves) for job in fair}
        self._used_at: dict[str, float] = {}
        self._keys: set[tuple[str, str | None]] = set()
        self._newcomers: list[Claim] = []

    def is_in_use(self, job: str) -> bool:
        """From any thread."""
        return time.monotonic() - self._used_at.get(job, -math.inf) < RECENT_SECONDS

    def note_claims(self, claims: Iterable[Claim]) -> None:
        """They show which jobs' turn it is in their queues."""
        if self._circles:
            latest = {each.queue: each for each in claims if each.job in self._circles and each.gate}
            self.queues |= {queue: each for queue, each in latest.items() if self._pace_of(each.job)}

    def lock_next(self, db: Session, queue: str, most: int) -> list[Claim]:
        """It closes, until `note_claims` is told of one of these."""
        like = self.queues.pop(queue)
        priorities = [it.priority for it in bookmarks().due_lanes() if it.queue == queue and it.awaits_limit]
        is_open = len(priorities) == 1 and self._pace_of(like.job)
        found = self._circles[like.job].lock_next(db, like.gate or "", queue, priorities[0], most) if is_open else []
        if not found and like.job in self._used_at:
            del self._used_at[like.job]
            self.on_close()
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
