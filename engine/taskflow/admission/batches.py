"""`batch`: a line's first run is admitted when its batch is full, or has waited long enough for more."""

from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta

from sqlalchemy import bindparam, select

from taskflow.admission.policy import Bucket, Policy, Situation
from taskflow.clock import iso
from taskflow.jobs.definition import Job
from taskflow.ledger.backlog import DUE
from taskflow.ledger.batches import GATHERED
from taskflow.ledger.lines import Waiter, in_lines_of, queue_of
from taskflow.ledger.run_keys import keys_in
from taskflow.ledger.tables import QUEUED, line_of, runs, state_guard
from taskflow.ledger.watermarks import ADMITTED, watermarks

_LEADERS = select(runs.c.gate, line_of(runs), runs.c.id).where(
    ADMITTED, runs.c.job == bindparam("name"), state_guard(QUEUED), DUE, ~runs.c.suspect
)


class Batches(Policy):
    counts_until_claimed = True
    #: False in a worker that has nothing else to do, and is to stop then.
    waits_for_more = True

    def __init__(self, situation: Situation) -> None:
        super().__init__(situation)
        self._why: dict[Bucket, str] = {}

    @classmethod
    def buckets(cls, job: Job[...], run: Waiter) -> Iterable[Bucket]:
        return [_bucket(job.name, run.gate, run.line)] if job.policies.batch else []

    def rooms(self, buckets: Collection[Bucket]) -> Mapping[Bucket, int]:
        for name in {each.name for each in buckets}:
            for gate, line, leader in self.db.connection().execute(_LEADERS, {"name": name, **watermarks([name])}):
                self._why[_bucket(name, gate, line)] = f"Waits for a batch, behind run {leader}"
            if self.waits_for_more:
                self._wait_for_more(name, [each for each in buckets if each.name == name and each not in self._why])
        return {each: int(each not in self._why) for each in buckets}

    def explain(self, bucket: Bucket) -> str:
        return self._why[bucket]

    def _wait_for_more(self, name: str, buckets: list[Bucket]) -> None:
        job = self.situation.jobs[name]
        size, patience = job.policies.batch, timedelta(seconds=job.policies.batch_wait)
        lines = [dict(zip(("at_gate", "line"), each.key.split("\n"), strict=True)) for each in buckets if patience]
        unsplit = [each for each in lines if not keys_in(each["line"]).half]
        given = in_lines_of(name, job.signature.shape, {queue_of(each["line"]) for each in unsplit})
        for gate, line, waiting, since, now in GATHERED.rows(self.db, unsplit, most=size, **given):
            if 0 < waiting < size and (left := (since + patience - now).total_seconds()) > 0:
                why = f"Waits until {iso(since + patience)} for more items: its batch has {waiting:,} of {size:,}"
                self._why[_bucket(name, gate, line)] = why
                self.situation.opens_in = min(left, self.situation.opens_in or left)


def _bucket(job: str, gate: str | None, line: str) -> Bucket:
    return Bucket(Batches, job, f"{gate}\n{line}")
