"""The fronts of lines that a worker knows of, kept in their order, so that a round reads only as far as it has room."""

from bisect import bisect, bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterator, Set
from datetime import datetime
from typing import NamedTuple

from taskflow.admission.places import Buckets
from taskflow.admission.policy import Bucket
from taskflow.ledger.lines import Waiter

Line = tuple[str, ...]
#: A job and a queue.
Source = tuple[str, str]


class Front(NamedTuple):
    run_at: datetime
    id: int
    line: Line
    run: Waiter
    buckets: Buckets
    fair_key: str


class _Lane:
    """The fronts of one source and priority. A job without fair turns has them all under one key."""

    def __init__(self) -> None:
        self.keys: list[str] = []
        self.by_key: dict[str, list[Front]] = {}
        #: Buckets that all its fronts need, so that a full one saves asking each.
        self._common: set[Bucket] = set()

    def add(self, front: Front) -> None:
        if not self.keys:
            self._common = set(front.buckets)
        elif not self._common.issubset(front.buckets):
            self._common.intersection_update(front.buckets)
        if (theirs := self.by_key.get(front.fair_key)) is None:
            insort(self.keys, front.fair_key)
            theirs = self.by_key[front.fair_key] = []
        insort(theirs, front)

    def remove(self, front: Front) -> None:
        del (theirs := self.by_key[front.fair_key])[bisect_left(theirs, front)]
        if not theirs:
            del self.by_key[front.fair_key], self.keys[bisect_left(self.keys, front.fair_key)]

    def in_turns(self, last: str, full: Set[Bucket]) -> Iterator[Front]:
        after = bisect(self.keys, last)
        turns = (iter(self.by_key[key]) for key in self.keys[after:] + self.keys[:after])
        while True:
            again = []
            for theirs in turns:
                if not full.isdisjoint(self._common):
                    return
                for front in theirs:
                    if full.isdisjoint(front.buckets):
                        again.append(theirs)
                        yield front
                        break
            if not again:
                return
            turns = (each for each in again)


class Fronts:
    def __init__(self) -> None:
        self.by_line: dict[Line, Front] = {}
        self._lanes: dict[Source, dict[int, _Lane]] = defaultdict(lambda: defaultdict(_Lane))

    def __len__(self) -> int:
        return len(self.by_line)

    def put(self, front: Front) -> None:
        self.drop(front.line)
        self.by_line[front.line] = front
        self._lanes[front.run.job, front.run.queue][front.run.priority].add(front)

    def drop(self, line: Line) -> None:
        if front := self.by_line.pop(line, None):
            self._lanes[front.run.job, front.run.queue][front.run.priority].remove(front)

    def sources(self) -> list[Source]:
        return list(self._lanes)

    def any_outside(self, full: Set[Bucket]) -> bool:
        return any(next(lane.in_turns("", full), None) for lanes in self._lanes.values() for lane in lanes.values())

    def in_order(
        self, source: Source, last_turn: Callable[[int], str], full: Set[Bucket] = frozenset()
    ) -> Iterator[Front]:
        """By priority, then by fair turns, and then by time, without those in a bucket that is `full` by then.

        `last_turn` gives the key that was served last at a priority.
        """
        for priority, lane in sorted(self._lanes[source].items(), reverse=True):
            yield from lane.in_turns(last_turn(priority), full)
