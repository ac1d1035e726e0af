"""All the policies together. A run takes a place in each of its buckets, or in none."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TypeVar, cast

from taskflow.admission.batches import Batches
from taskflow.admission.concurrency import Concurrency
from taskflow.admission.policy import UNLIMITED, Bucket, Policy, Situation
from taskflow.admission.precedence import Precedence
from taskflow.admission.rate import Rate
from taskflow.admission.stops import Stops
from taskflow.admission.window import Window
from taskflow.jobs.definition import Job
from taskflow.ledger.lines import Waiter

#: In the order in which they are given as the reason for a wait.
POLICIES: Sequence[type[Policy]] = (Stops, Concurrency, Rate, Precedence, Batches, Window)
P = TypeVar("P", bound=Policy)
Buckets = tuple[Bucket, ...]


def buckets_of(job: Job[...], run: Waiter) -> Buckets:
    return tuple(each for kind in POLICIES for each in kind.buckets(job, run))


class Places:
    def __init__(self, situation: Situation, full: set[Bucket] | None = None) -> None:
        """`full` has those that are known to have no room, and gets those that turn out so."""
        self.full = set[Bucket]() if full is None else full
        self.policies = {kind: kind(situation) for kind in POLICIES}
        self.left: dict[Bucket, int] = {}
        self._sharing: dict[Bucket, list[Bucket]] = {}

    def policy(self, kind: type[P]) -> P:
        return cast(P, self.policies[kind])

    def count(self, of_runs: Iterable[Buckets]) -> None:
        """Before the other methods are asked about these, and before any place is taken."""
        unknown: dict[type[Policy], set[Bucket]] = defaultdict(set)
        for each in set(chain.from_iterable(of_runs)) - self.left.keys() - self.full:
            unknown[each.policy].add(each)
        for kind, buckets in unknown.items():
            self.left |= (rooms := self.policies[kind].rooms(buckets))
            self.full.update(each for each, room in rooms.items() if room <= 0)

    def room(self, buckets: Buckets) -> int:
        return min(map(self.left.__getitem__, buckets), default=UNLIMITED) if self.full.isdisjoint(buckets) else 0

    def take(self, buckets: Buckets) -> bool:
        if not self.full.isdisjoint(buckets):
            return False
        for bucket in buckets:
            if (sharing := self._sharing.get(bucket)) is None:
                sharing = self._sharing[bucket] = list(self.policies[bucket.policy].shares_places_with(bucket))
            for each in sharing:
                left = self.left[each] = self.left[each] - 1
                if left <= 0:
                    self.full.add(each)
        return True

    def obstacle(self, buckets: Buckets) -> str | None:
        return next((self.policies[each.policy].explain(each) for each in buckets if each in self.full), None)
