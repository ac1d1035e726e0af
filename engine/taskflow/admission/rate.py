"""`rate`: how many attempts have started lately, for each of a limit's keys."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from sqlalchemy import Select, func, select

from taskflow.admission.policy import UNLIMITED, Bucket, Policy
from taskflow.database.schema import among
from taskflow.jobs.definition import Job
from taskflow.jobs.limit_keys import current_spelling, every_spelling
from taskflow.ledger import starts
from taskflow.ledger.limit_tables import shared_name
from taskflow.ledger.lines import Waiter
from taskflow.ledger.run_keys import keys_in
from taskflow.ledger.tables import QUEUED, runs, state_guard
from taskflow.ledger.watermarks import ADMITTED, watermarks

_KEYS = runs.c["rate_key", "keys"]
_ADMITTED: Select[*tuple[Any, ...]] = (
    select(*_KEYS, func.count()).where(ADMITTED, among(runs.c.job, "jobs"), state_guard(QUEUED)).group_by(*_KEYS)
)


class Rate(Policy):
    @classmethod
    def buckets(cls, job: Job[...], run: Waiter) -> Iterator[Bucket]:
        if job.policies.rate:
            yield Bucket(cls, job.name, _own_key(job, run.rate_key))
        yield from cls.shared_buckets(job, run)

    def rooms(self, buckets: Collection[Bucket]) -> Mapping[Bucket, int]:
        by_limit: dict[tuple[str, bool], list[Bucket]] = defaultdict(list)
        for each in buckets:
            by_limit[each.name, each.is_shared].append(each)
        rooms: dict[Bucket, int] = {}
        for (name, is_shared), wanted in by_limit.items():
            rate = self.situation.terms(name, is_shared=is_shared).rate
            used = self.used(name, [each.key for each in wanted], is_shared=is_shared) if rate else Counter()
            rooms |= {each: (rate.starts if rate else UNLIMITED) - used[each.key] for each in wanted}
        return rooms

    def explain(self, bucket: Bucket) -> str:
        rate = self.situation.terms(bucket.name, is_shared=bucket.is_shared).rate
        return f"Waits for {bucket.label} of {rate}, which is used up"

    def prepare(self) -> None:
        own = [name for name, job in self.situation.jobs.items() if job.policies.rate]
        shared = [name for name in self.situation.limits if self.situation.terms(name, is_shared=True).rate]
        for name in (*own, *map(shared_name, shared)):
            starts.sum_up(self.db, name)

    def used(self, name: str, keys: Collection[str] | None, *, is_shared: bool) -> Counter[str]:
        """An admitted run may start at any moment, so it counts already.

        Those are read first: one that is claimed between the two reads then counts twice, and is not missed.
        """
        used, job = Counter[str](), None if is_shared else self.situation.jobs[name]
        jobs = self.situation.jobs_under(name) if is_shared else [name]
        for rate_key, its_keys, count in self.db.connection().execute(_ADMITTED, {"jobs": jobs, **watermarks(jobs)}):
            for key in [rate_key] if job else (key for limit, key in keys_in(its_keys).limits if limit == name):
                used[_own_key(job, key)] += count
        is_for_all = keys is None or (job and not job.policies.rate_key)
        asked = None if is_for_all else [each for key in keys or () for each in every_spelling(key)]
        for key, count in starts.counted(self.db, name if job else shared_name(name), asked).items():
            used[_own_key(job, key)] += count
        return used


def _own_key(job: Job[...] | None, key: str | None) -> str:
    """Runs keep their key when the job loses its `rate_key`, and have none from before it had one."""
    return current_spelling(key) if key and (job is None or job.policies.rate_key) else ""
