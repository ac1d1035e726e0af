"""A shared limit that an operator has paused, or that a job has postponed, has no room at all."""

from collections.abc import Collection, Iterable, Mapping

from taskflow.admission.policy import UNLIMITED, Bucket, Policy, Situation
from taskflow.clock import iso
from taskflow.jobs.definition import Job
from taskflow.jobs.limit_keys import spellings
from taskflow.ledger.lines import Waiter
from taskflow.ledger.shared_limits import postponed


class Stops(Policy):
    def __init__(self, situation: Situation) -> None:
        super().__init__(situation)
        self._why: dict[Bucket, str] = {}

    @classmethod
    def buckets(cls, job: Job[...], run: Waiter) -> Iterable[Bucket]:
        return cls.shared_buckets(job, run)

    def rooms(self, buckets: Collection[Bucket]) -> Mapping[Bucket, int]:
        for name in {each.name for each in buckets}:
            keys = {each: ["", *spellings(each.key)] for each in buckets if each.name == name}
            until = postponed(self.db, name, {key for each in keys.values() for key in each})
            for bucket, its_keys in keys.items():
                if self.situation.standings[name].paused_at:
                    self._why[bucket] = "is paused"
                elif times := [until[key] for key in its_keys if key in until]:
                    self._why[bucket] = f"was postponed until {iso(max(times))}"
        return {each: 0 if each in self._why else UNLIMITED for each in buckets}

    def explain(self, bucket: Bucket) -> str:
        return f"Waits because {bucket.label} {self._why[bucket]}"
