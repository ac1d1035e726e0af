"""How many of a job's runs may be admitted and not yet claimed.

A queue keeps the order in which it was filled. So a job that takes fair turns gives it little more than the workers
can take, and a key that comes later has few runs ahead of it. Under a shared limit, it bounds what each round counts.
"""

from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, timedelta

from sqlalchemy import bindparam, func, select

from taskflow.admission.policy import Bucket, Policy, Situation
from taskflow.jobs.definition import Job
from taskflow.ledger.backlog import DUE
from taskflow.ledger.lines import Waiter
from taskflow.ledger.tables import QUEUED, runs, state_guard
from taskflow.ledger.watermarks import ADMITTED, watermarks

MOST = 1000
#: Redis tells no closer times apart.
TICK = timedelta(milliseconds=1)
_LANE = runs.c["queue", "priority"]
_ADMITTED = (
    select(*_LANE, func.count(), func.max(runs.c.run_at), func.min(runs.c.id))
    .where(ADMITTED, runs.c.job == bindparam("name"), state_guard(QUEUED), DUE, ~runs.c.suspect)
    .group_by(*_LANE)
)


class Window(Policy):
    counts_until_claimed = True

    def __init__(self, situation: Situation) -> None:
        super().__init__(situation)
        #: For each job, the place in its queue that is just behind its admitted runs.
        self.backs: dict[str, datetime] = {}
        self._ahead: dict[Bucket, int | None] = {}

    @classmethod
    def buckets(cls, job: Job[...], run: Waiter) -> Iterable[Bucket]:
        has_one = job.policies.fair_key or job.policies.limits
        return [Bucket(cls, job.name, f"{run.queue} {run.priority}")] if has_one else []

    def rooms(self, buckets: Collection[Bucket]) -> Mapping[Bucket, int]:
        rooms = {}
        for name in {each.name for each in buckets}:
            lanes = self.db.connection().execute(_ADMITTED, {"name": name, **watermarks([name])}).all()
            size = min(1 + self.situation.demand, MOST) if self.situation.jobs[name].policies.fair_key else MOST
            if lanes:
                self.backs[name] = max(lane[3] for lane in lanes) + TICK
            for bucket in (each for each in buckets if each.name == name):
                queue, priority = _lane_of(bucket)
                ahead = [lane for lane in lanes if lane.queue == queue and lane.priority >= priority]
                admitted = sum(lane[2] for lane in ahead)
                rooms[bucket] = size - admitted if admitted <= size // 2 else 0  # so that each round is worth its cost
                self._ahead[bucket] = min((lane[4] for lane in ahead), default=None)
        return rooms

    def shares_places_with(self, bucket: Bucket) -> Iterable[Bucket]:
        queue, priority = _lane_of(bucket)
        its_own = (each for each in self._ahead if each.name == bucket.name)
        return [each for each in its_own if _lane_of(each)[0] == queue and _lane_of(each)[1] <= priority]

    def explain(self, bucket: Bucket) -> str:
        what = "its key's turn" if self.situation.jobs[bucket.name].policies.fair_key else "a free thread"
        return f"Waits for {what}, behind run {self._ahead[bucket]}"


def _lane_of(bucket: Bucket) -> tuple[str, int]:
    queue, priority = bucket.key.split()
    return queue, int(priority)
