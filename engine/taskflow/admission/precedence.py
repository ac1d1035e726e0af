"""A run under two shared limits would starve while others took each place as it came free. So one is kept for it.

Only for the run that has waited longest, so that no two hold places for which the other waits, and only against runs
that came later.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime

from sqlalchemy import select

from taskflow.admission.concurrency import Concurrency
from taskflow.admission.order import next_in_order
from taskflow.admission.policy import UNLIMITED, Bucket, Policy, Situation
from taskflow.admission.rate import Rate
from taskflow.admission.stops import Stops
from taskflow.database.schema import db_now
from taskflow.jobs.definition import Job, known_jobs
from taskflow.ledger.leases import WORKER, live_processes
from taskflow.ledger.lines import Waiter, fronts, read_lines
from taskflow.ledger.misfits import any_may_take

#: A place that is kept is idle, so none is for a run that has waited less.
PATIENCE_SECONDS = 10
#: Of so many of the first, one is looked for that waits only for shared limits.
CANDIDATES = 20


class Precedence(Policy):
    counts_until_claimed = True

    def __init__(self, situation: Situation) -> None:
        super().__init__(situation)
        self._kept_for: dict[Bucket, int] = {}

    @classmethod
    def buckets(cls, job: Job[...], run: Waiter) -> Iterable[Bucket]:
        """One for each job that its runs could starve."""
        if not job.policies.limits:
            return ()
        jobs = [each for each in known_jobs().values() if each.policies.limits]
        exposed = [it.name for it in jobs if _may_starve(it, job) and _is_exposed(it, jobs)]
        return [_against(name, each) for name in exposed for each in cls.shared_buckets(job, run)]

    def rooms(self, buckets: Collection[Bucket]) -> Mapping[Bucket, int]:
        rooms, jobs = dict.fromkeys(buckets, UNLIMITED), self.situation.jobs
        exposed = {each.key.split()[0] for each in buckets} & jobs.keys()
        waiting = [run for name in jobs for run in fronts(self.db, name)] if exposed else []
        for run in self._overdue(run for run in waiting if run.job in exposed):
            if (places := self._to_keep_for(run)) is None:
                continue
            earlier = (it for it in waiting if _rank(it) < _rank(run) and _may_starve(jobs[run.job], jobs[it.job]))
            theirs = {each for it in earlier for each in self.buckets(jobs[it.job], it)}
            for place, room in places:
                if (bucket := _against(run.job, place)) in rooms.keys() - theirs:
                    rooms[bucket], self._kept_for[bucket] = min(rooms[bucket], room - 1), run.id
            break
        return rooms

    def explain(self, bucket: Bucket) -> str:
        return f"Waits for {bucket.label}, whose last place is kept for run {self._kept_for[bucket]}"

    def _overdue(self, runs: Iterable[Waiter]) -> Iterable[Waiter]:
        """Those that a worker would start, if they were admitted."""
        long_ago = self.db.execute(select(db_now(-PATIENCE_SECONDS))).scalar_one()
        first = sorted((run for run in runs if run.run_at < long_ago), key=_rank)[:CANDIDATES]
        workers = live_processes(self.db, WORKER) if first else []
        return (run for run in first if any_may_take(workers, run.queue, run.job, None) and self._is_ready(run))

    def _is_ready(self, run: Waiter) -> bool:
        shape = self.situation.jobs[run.job].signature.shape
        if run.order_key:
            return bool(next_in_order(self.db, run.job, [run.order_key], shape))
        return bool(read_lines(self.db, run.job, shape, [(run, 1)], locking=False))

    def _to_keep_for(self, run: Waiter) -> list[tuple[Bucket, int]] | None:
        """With their rooms, up to the first that is full. None if it waits for something that no rival takes."""
        job, rooms = self.situation.jobs[run.job], dict[Bucket, int]()
        for kind in (Stops, Rate, Concurrency):
            rooms |= kind(self.situation).rooms(list(kind.buckets(job, run)))
        if any(room <= 0 and (each.policy is Stops or not each.is_shared) for each, room in rooms.items()):
            return None
        kept: list[tuple[Bucket, int]] = []
        for each in sorted((each for each in rooms if each.is_shared), key=self._slowest_first):
            if rooms[each] <= 0:
                return kept or None
            kept += [(each, rooms[each])] if rooms[each] < UNLIMITED // 2 else []
        return kept

    def _slowest_first(self, bucket: Bucket) -> tuple[float, str, str]:
        """So that no place under a quick limit is idle while a daily rate is used up."""
        rate = bucket.policy is Rate and self.situation.terms(bucket.name, is_shared=True).rate
        return -rate.seconds if rate else math.inf, bucket.name, bucket.key


def _may_starve(job: Job[...], rival: Job[...]) -> bool:
    """Whether the rival takes some of its places, and does not wait for the others."""
    return set() < _in_common(job, rival) < _in_common(job, job)


def _is_exposed(job: Job[...], jobs: Iterable[Job[...]]) -> bool:
    """If its rivals all need one of its limits, its other places come free and stay so, and it has its chance."""
    taken = [_in_common(job, each) for each in jobs if _may_starve(job, each)]
    return any(one - other and other - one for one in taken for other in taken)


def _in_common(*jobs: Job[...]) -> set[tuple[str, bool]]:
    return set.intersection(*({(each.name, each.key is None) for each in it.policies.limits} for it in jobs))


def _against(job: str, place: Bucket) -> Bucket:
    return Bucket(Precedence, place.name, f"{job} {place.key}", is_shared=True)


def _rank(run: Waiter) -> tuple[int, datetime, int]:
    return -run.priority, run.run_at, run.id
