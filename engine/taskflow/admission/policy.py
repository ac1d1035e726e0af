"""What a policy must answer: which of its buckets a run takes a place in, and how many places those have left."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import ClassVar, NamedTuple

from sqlalchemy.orm import Session

from taskflow.base.options import Rate
from taskflow.jobs.definition import Job
from taskflow.jobs.limit_keys import current_spelling
from taskflow.jobs.policies import Limit
from taskflow.ledger.lines import Waiter
from taskflow.ledger.run_keys import keys_in
from taskflow.ledger.shared_limits import Standing, standings

UNLIMITED = sys.maxsize


class Bucket(NamedTuple):
    policy: type["Policy"]
    #: A job's, or a shared limit's.
    name: str
    key: str
    is_shared: bool = False

    @property
    def label(self) -> str:
        return f"the limit {self.name}" if self.is_shared else "its job's limit"


class Terms(NamedTuple):
    concurrency: int | None
    rate: Rate | None


class Situation:
    """What the policies are asked about: some jobs, as one transaction sees them."""

    def __init__(self, db: Session, jobs: Iterable[Job[...]], demand: int = 0) -> None:
        """`demand` is how many runs the asking worker could take now."""
        self.db, self.demand = db, demand
        self.jobs = {each.name: each for each in jobs}
        self.limits: dict[str, Limit] = {it.name: it for each in self.jobs.values() for it in each.policies.limits}
        #: In how many seconds a bucket gets room by itself, where a policy knows that.
        self.opens_in: float | None = None
        self._standings: dict[str, Standing] | None = None

    @property
    def standings(self) -> dict[str, Standing]:
        # Not a `cached_property`, which in Python 3.11 would hold one lock for all threads while it asks the database.
        if self._standings is None:
            self._standings = standings(self.db, self.limits)
        return self._standings

    def terms(self, name: str, *, is_shared: bool) -> Terms:
        if not is_shared:
            return Terms(self.jobs[name].policies.concurrency, self.jobs[name].policies.rate)
        declared, changed = self.limits[name], self.standings[name]
        return Terms(
            changed.concurrency or declared.concurrency, Rate.parse(changed.rate) if changed.rate else declared.rate
        )

    def jobs_under(self, limit: str) -> list[str]:
        """With those that only other workers' code has."""
        own = [name for name, job in self.jobs.items() if any(each.name == limit for each in job.policies.limits)]
        return sorted({*own, *(self.standings[limit].jobs or ())})


class Policy(ABC):
    """While runs are admitted, the locks of their jobs and limits keep its answers true."""

    #: Whether a claim makes room, as the end of an attempt does under any policy.
    counts_until_claimed: ClassVar[bool] = False

    def __init__(self, situation: Situation) -> None:
        self.situation, self.db = situation, situation.db

    @classmethod
    @abstractmethod
    def buckets(cls, job: Job[...], run: Waiter) -> Iterable[Bucket]: ...

    @abstractmethod
    def rooms(self, buckets: Collection[Bucket]) -> Mapping[Bucket, int]: ...

    @abstractmethod
    def explain(self, bucket: Bucket) -> str:
        """A sentence without its full stop, for a bucket in which `rooms` has found none."""

    def shares_places_with(self, bucket: Bucket) -> Iterable[Bucket]:
        """The buckets that have one less when a run takes a place in this one."""
        return (bucket,)

    def prepare(self) -> None:  # noqa: B027
        """Called under the locks, before runs are admitted."""

    @classmethod
    def shared_buckets(cls, job: Job[...], run: Waiter) -> list[Bucket]:
        """Not of a limit that the job has lost since the run was dispatched."""
        wanted = {(each.name, each.key is not None) for each in job.policies.limits}
        its_own = (each for each in keys_in(run.keys).limits if (each[0], bool(each[1])) in wanted)
        return [Bucket(cls, name, key and current_spelling(key), is_shared=True) for name, key in its_own]
