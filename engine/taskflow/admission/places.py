"""All the policies together. A run takes a place in each of its buckets, or in none."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar, cast

from taskflow.admission.batches import Batches
from taskflow.admission.concurrency import Concurrency
from taskflow.admission.policy import UNLIMITED, Bucket, Policy, Situation
from taskflow.admission.rate import Rate
from taskflow.admission.stops import Stops
from taskflow.admission.window import Window
from taskflow.jobs.definition import Job
from taskflow.ledger.lines import Waiter

#: In the order in which they are given as the reason for a wait.
POLICIES: Sequence[type[Policy]] = (Stops, Concurrency, Rate, Batches, Window)
P = TypeVar("P", bound=Policy)
Buckets = tuple[Bucket, ...]


class BucketsOf(dict[tuple[object, ...], Buckets]):
    """Remembers them, since the same lines are asked about round after round."""

    def __init__(self, jobs: Iterable[Job[...]]) -> None:
        self._jobs = {each.name: each for each in jobs}

    def __call__(self, run: Waiter) -> Buckets:
        if (found := self.get(alike := run[1:-1])) is None:
            found = self[alike] = tuple(each for kind in POLICIES for each in kind.buckets(self._jobs[run.job], run))
        return found


class Places:
    def __init__(
        self, situation: Situation, buckets_of: BucketsOf | None = None, full: set[Bucket] | None = None
    ) -> None:
        """`full` has those that are known to have no room, and gets those that turn out so."""
        self.buckets_of = BucketsOf(situation.jobs.values()) if buckets_of is None else buckets_of
        self.full = set[Bucket]() if full is None else full
        self.policies = {kind: kind(situation) for kind in POLICIES}
        self.left: dict[Bucket, int] = {}
        self._sharing: dict[Bucket, list[Bucket]] = {}

    def policy(self, kind: type[P]) -> P:
        return cast(P, self.policies[kind])

    def count(self, runs: Iterable[Waiter]) -> None:
        """Before the other methods are asked about these runs, and before any place is taken."""
        unknown: dict[type[Policy], set[Bucket]] = defaultdict(set)
        for each in {each for run in runs for each in self.buckets_of(run)} - self.left.keys() - self.full:
            unknown[each.policy].add(each)
        for kind, buckets in unknown.items():
            self.left |= (rooms := self.policies[kind].rooms(buckets))
            self.full.update(each for each, room in rooms.items() if room <= 0)

    def may_have_room(self, run: Waiter) -> bool:
        return self.full.isdisjoint(self.buckets_of(run))

    def room(self, run: Waiter) -> int:
        return (
            min(map(self.left.__getitem__, self.buckets_of(run)), default=UNLIMITED) if self.may_have_room(run) else 0
        )

    def take(self, run: Waiter) -> bool:
        if not self.may_have_room(run):
            return False
        for bucket in self.buckets_of(run):
            if bucket not in self._sharing:
                self._sharing[bucket] = list(self.policies[bucket.policy].shares_places_with(bucket))
            for each in self._sharing[bucket]:
                self.left[each] -= 1
                if self.left[each] <= 0:
                    self.full.add(each)
        return True

    def obstacle(self, run: Waiter) -> str | None:
        full = (each for each in self.buckets_of(run) if each in self.full)
        return next((self.policies[each.policy].explain(each) for each in full), None)
