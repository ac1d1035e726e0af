"""Whose turn it is. Each queue that has work gets its share of the starts, so that a backlog holds up no other."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from math import ceil

from taskflow.ledger.claims import Claim
from taskflow.ledger.threads import room
from taskflow.worker.scope import Scope

#: In one round.
MAX_QUEUES = 100


class QueueShares:
    def __init__(self, scope: Scope) -> None:
        #: The queues that may have work, each with the priorities that it may have.
        self.unread: dict[str, set[int]] = {}
        self._scope = scope
        self._noticed: set[tuple[str, int]] = set()
        #: How far each queue has got, in starts for each unit of its weight. The one that is furthest behind is next.
        self._served: dict[str, float] = {}
        self._now_serving = 0.0

    def notice(self, queues: Mapping[str, Iterable[int]]) -> bool:
        served = [(queue, each) for queue in filter(self._scope.serves, queues) for each in queues[queue]]
        self._noticed.update(served)
        return bool(served)

    def next(self, busy: Sequence[Claim], most: int) -> dict[str, int]:
        """The queues that are next, each with how many of `most` runs it may have."""
        while self._noticed:
            queue, priority = self._noticed.pop()
            self.unread.setdefault(queue, set()).add(priority)
            # A queue saves up no turns while it is empty.
            self._served[queue] = max(self._served.get(queue, 0), self._now_serving)
        if not most:
            return {}
        scope, used = self._scope, Counter(claim.queue for claim in busy)
        in_order = sorted(self.unread, key=self._served.__getitem__)
        # The slow queues share their threads, so one has a turn at a time.
        rooms = (
            (each, room(each, scope.threads, used, scope.kept_from)) for each in in_order if each in scope.kept_from
        )
        slow = dict(islice(((queue, left) for queue, left in rooms if left > 0), 1))
        if in_order and not slow and self._lacks_only_a_thread(in_order[0], used):
            return {}  # prefetched runs would take each thread that comes free
        in_order = [each for each in in_order if each in slow or each not in scope.kept_from][:MAX_QUEUES]
        unit = most / (sum(map(self._weight, in_order)) or 1)
        return {each: min(max(ceil(unit * self._weight(each)), scope.threads), most) for each in in_order} | slow

    def count(self, starts: Mapping[str, int]) -> None:
        self._now_serving = min(map(self._served.__getitem__, starts))
        for queue, number in starts.items():
            self._served[queue] += number / self._weight(queue)

    def _lacks_only_a_thread(self, queue: str, used: Counter[str]) -> bool:
        """Whether it is a slow queue, and those have fewer threads than they may."""
        slow = self._scope.kept_from
        return queue in slow and sum(used[each] for each in slow) < self._scope.threads - 1

    def _weight(self, queue: str) -> int:
        return self._scope.weights.get(queue, 1)
