"""`concurrency`: how many runs are past their gate at once. An entry's runs that take turns have room for one."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from sqlalchemy import ColumnElement, Select, Text, bindparam, func, select

from taskflow.admission.policy import UNLIMITED, Bucket, Policy, Situation
from taskflow.database.schema import among, unindexed
from taskflow.jobs.definition import Job
from taskflow.jobs.limit_keys import current_spelling, spellings
from taskflow.ledger.lines import Waiter
from taskflow.ledger.misfits import MISFIT_GATE
from taskflow.ledger.requests import TURN_GATE
from taskflow.ledger.run_keys import keys_in
from taskflow.ledger.tables import PAST_ITS_GATE, runs, stopping
from taskflow.ledger.watermarks import ADMITTED, above_watermark, watermarks

#: How many runs that do not fit some worker are let back into their queue at once.
MAX_MISFITS = 500


def _inside(column: ColumnElement[str], *admitted: ColumnElement[bool]) -> Select[*tuple[Any, ...]]:
    """For each value, how many admitted or stopping runs have it, and the first. One statement counts each once."""
    live = select(column.label("value"), runs.c.id).where(*admitted)
    # No join: an empty table has no statistics, so PostgreSQL might start from the runs.
    its = select(column).where(runs.c.id == stopping.c.run_id, among(unindexed(runs.c.job), "its_jobs"))
    inside = live.union_all(select(its.scalar_subquery(), stopping.c.run_id)).subquery()
    return select(inside.c.value, func.count(), func.min(inside.c.id)).group_by(inside.c.value)


_OF_THE_GATES = among(runs.c.gate, "gates"), unindexed(runs.c.job) == bindparam("name", type_=Text)
_AT_GATES = _inside(runs.c.gate, PAST_ITS_GATE, above_watermark("admitted"), *_OF_THE_GATES)
_BY_KEYS = _inside(runs.c["keys"], ADMITTED, among(runs.c.job, "jobs"))


class Concurrency(Policy):
    def __init__(self, situation: Situation) -> None:
        super().__init__(situation)
        self._holders: dict[Bucket, int] = {}

    @classmethod
    def buckets(cls, job: Job[...], run: Waiter) -> Iterator[Bucket]:
        if job.policies.concurrency or run.gate == MISFIT_GATE or run.gate.startswith(TURN_GATE):
            yield Bucket(cls, job.name, current_spelling(run.gate))
        yield from cls.shared_buckets(job, run)

    def rooms(self, buckets: Collection[Bucket]) -> Mapping[Bucket, int]:
        capacities, used = {each: self._capacity(each) for each in buckets}, Counter[Bucket]()
        keys: dict[tuple[str, bool], list[str]] = defaultdict(list)
        for each in (each for each in buckets if capacities[each] < UNLIMITED):
            keys[each.name, each.is_shared].append(each.key)
        for (name, is_shared), wanted in keys.items():
            for bucket, count, first in self.under_a_limit(name) if is_shared else self._at_gates(name, wanted):
                used[bucket] += count
                self._holders[bucket] = first
        return {each: capacity - used[each] for each, capacity in capacities.items()}

    def explain(self, bucket: Bucket) -> str:
        behind = f", behind run {self._holders[bucket]}"
        if bucket.key.startswith(TURN_GATE):
            return f"Waits for the earlier runs of its entry{behind}"
        return f"Waits for {bucket.label} of {self._capacity(bucket):,} at once{behind}"

    def under_a_limit(self, name: str) -> Iterator[tuple[Bucket, int, int]]:
        jobs = self.situation.jobs_under(name)
        given = {"jobs": jobs, "its_jobs": jobs, **watermarks(jobs)}
        for keys, count, first in self.db.connection().execute(_BY_KEYS, given):
            for key in (key for limit, key in keys_in(keys).limits if limit == name):
                yield Bucket(Concurrency, name, key and current_spelling(key), is_shared=True), count, first

    def _at_gates(self, job: str, gates: list[str]) -> Iterator[tuple[Bucket, int, int]]:
        given = {"name": job, "its_jobs": [job], "gates": [each for gate in gates for each in spellings(gate)]}
        for gate, count, first in self.db.connection().execute(_AT_GATES, given | watermarks([job])):
            if gate:
                yield Bucket(Concurrency, job, current_spelling(gate)), count, first

    def _capacity(self, bucket: Bucket) -> int:
        if bucket.key == MISFIT_GATE:
            return MAX_MISFITS
        if bucket.key.startswith(TURN_GATE):
            return 1
        return self.situation.terms(bucket.name, is_shared=bucket.is_shared).concurrency or UNLIMITED
