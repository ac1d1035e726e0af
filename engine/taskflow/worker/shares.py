"""Whose turn it is. Each queue that has work gets its share of the starts, so that a backlog holds up no other.

Plain and async runs have room of their own, and so turns of their own.
"""

from collections.abc import Iterable, Mapping
from itertools import islice
from math import ceil

from taskflow.worker.room import Room
from taskflow.worker.scope import Scope

#: The most queues in one round.
MAX_QUEUES = 100


class QueueShares:
    def __init__(self, scope: Scope) -> None:
        #: The queues that may have work, each with the priorities that it may have.
        self.unread: dict[str, set[int]] = {}
        self._scope = scope
        self._noticed: set[tuple[str, int]] = set()
        #: For each kind of run, each queue's starts for each unit of its weight. The one with the fewest is next.
        self._served: dict[bool, dict[str, float]] = {False: {}, True: {}}
        self._now_serving = {False: 0.0, True: 0.0}

    def notice(self, queues: Mapping[str, Iterable[int]]) -> bool:
        served = [(queue, each) for queue in filter(self._scope.serves, queues) for each in queues[queue]]
        self._noticed.update(served)
        return bool(served)

    def take_notice(self) -> None:
        """Of what other threads have said since the last round."""
        while self._noticed:
            queue, priority = self._noticed.pop()
            self.unread.setdefault(queue, set()).add(priority)
            for is_async, served in self._served.items():  # a queue saves up no turns while it is empty
                served[queue] = max(served.get(queue, 0), self._now_serving[is_async])

    def note_empty(self, queue: str, *, down_to: int | None) -> None:
        """It has no run of this priority or a higher one, or else none at all."""
        priorities = self.unread.pop(queue)
        if down_to is not None and (lower := {each for each in priorities if each < down_to}):
            self.unread[queue] = lower

    def next(self, room: Room, most: int, among: Iterable[str], *, is_async: bool) -> dict[str, int]:
        """Of these queues, those that are next, each with how many of `most` runs it may have."""
        if not most:
            return {}
        scope, kept_from = self._scope, () if is_async else self._scope.kept_from
        in_order = sorted(among, key=self._served[is_async].__getitem__)
        # The slow queues share their threads, so one has a turn at a time.
        rooms = ((each, room.of_kind(False, each)) for each in in_order if each in kept_from)
        slow = dict(islice(((queue, left) for queue, left in rooms if left), 1))
        if in_order and not slow and in_order[0] in kept_from and self._slow_queues_lack_only_a_thread(room):
            return {}  # prefetched runs would take each thread that comes free
        in_order = [each for each in in_order if each in slow or each not in kept_from][:MAX_QUEUES]
        unit = most / (sum(map(self._weight, in_order)) or 1)
        return {each: min(max(ceil(unit * self._weight(each)), scope.threads), most) for each in in_order} | slow

    def count(self, starts: Mapping[str, int], *, is_async: bool) -> None:
        served = self._served[is_async]
        self._now_serving[is_async] = min(map(served.__getitem__, starts))
        for queue, number in starts.items():
            served[queue] += number / self._weight(queue)

    def _slow_queues_lack_only_a_thread(self, room: Room) -> bool:
        return sum(room.used[each] for each in self._scope.kept_from) < self._scope.threads - 1

    def _weight(self, queue: str) -> int:
        return self._scope.weights.get(queue, 1)
