"""A worker's Claim stage: its next runs come from Redis, or from the ledger itself when there is no Redis to ask."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, islice, takewhile
from math import ceil
from typing import Protocol

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from taskflow.admission.limits import limited_jobs
from taskflow.database import after_commit
from taskflow.database.schema import among
from taskflow.ledger.backlog import of_jobs
from taskflow.ledger.claiming import Candidates
from taskflow.ledger.claims import Claim
from taskflow.ledger.leases import room
from taskflow.ledger.messages.redis_queues import Message
from taskflow.ledger.tables import QUEUED, runs, state_guard, state_is
from taskflow.worker.prefetch import Prefetch
from taskflow.worker.redis_link import RedisLink
from taskflow.worker.scope import Scope

#: The most queues in one round.
MAX_QUEUES = 100
#: The runs for free threads, and those that were prefetched.
Claimed = tuple[list[Claim], list[Claim]]
#: Tries for some runs, in the caller's transaction. It is told if that is `alone`, with nothing else to commit.
Claiming = Callable[[Session, bool], Claimed]


class Claimer(Protocol):
    def notice(self, queues: Mapping[str, Iterable[int]]) -> bool:
        """Learn, in any thread, that these queues have work of these priorities. Returns whether any is for it."""

    def choose(self, busy: Sequence[Claim]) -> Claiming | None:
        """None if nothing is worth a try beside the runs that the threads have now."""

    def has_more(self) -> bool:
        """Whether it is worth asking again at once."""


class QueueShares:
    """Whose turn it is. Each queue that has work gets its share of the starts, so that a backlog holds up no other."""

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


class QueueClaimer:
    def __init__(self, worker: str, scope: Scope, redis: RedisLink, prefetch: Prefetch) -> None:
        self._shares = QueueShares(scope)
        self._scope = scope
        self._redis = redis
        self._prefetch = prefetch
        startable = select(runs.c.id).where(scope.ordinary)
        lane = startable.where(state_is(QUEUED), runs.c.queue == bindparam("in_queue"))
        oldest = lane.where(runs.c.priority == bindparam("of_priority")).order_by(runs.c.run_at, runs.c.id)
        self._oldest = Candidates(oldest.limit(bindparam("most")), worker)
        named = startable.where(among(runs.c.id, "ids"), state_guard(QUEUED), among(runs.c.queue, "queues"))
        self._named = Candidates(named, worker)
        # A start that counts against a limit is noted in the transaction that claims it.
        self._uncounted = Candidates(named.where(~of_jobs(limited_jobs(counting_starts=True))), worker)

    def notice(self, queues: Mapping[str, Iterable[int]]) -> bool:
        return self._shares.notice(queues)

    def choose(self, busy: Sequence[Claim]) -> Claiming | None:
        free = max(self._scope.threads - len(busy), 0)
        most = free + self._prefetch.room()
        while wanted := self._shares.next(busy, most):
            if (taken := self._redis.take(wanted, most)) is None:
                return partial(self._claim_oldest, *next(iter(wanted.items())), free)
            left = most
            for queue, ids in taken.items():
                if len(ids) < min(wanted[queue], left):
                    del self._shares.unread[queue]
                left -= len(ids)
            if left < most:
                return partial(self._claim_named, {queue: ids for queue, ids in taken.items() if ids}, free)
        return None

    def has_more(self) -> bool:
        return bool(self._shares.unread)

    def _claim_named(self, taken: dict[str, list[int]], free: int, db: Session, alone: bool) -> Claimed:
        place = {run_id: number for number, run_id in enumerate(chain(*taken.values()))}
        named = {"ids": list(place), "queues": list(taken)}
        # What cannot be claimed counts too, or such a queue would keep its turn.
        starts = {queue: len(ids) for queue, ids in taken.items()}
        try:
            if len(place) <= free:
                claims = self._uncounted.claim(None, **named) if alone else []
                claims += self._named.claim(db, **named) if len(claims) < len(place) else []
                return sorted(claims, key=lambda claim: place[claim.run_id]), []
            locked = sorted(self._named.lock(db, **named), key=lambda each: place[each[0].run_id])
            at_once, ahead = self._claim_first(db, [claim for claim, _ in locked], free)
            if left := [message for _, message in locked[len(at_once) + len(ahead) :]]:
                after_commit(db, partial(self._put_back, left))
            for message in left:
                starts[message.queue] -= 1
            return at_once, ahead
        finally:
            self._shares.count(starts)

    def _claim_oldest(self, queue: str, most: int, free: int, db: Session, _alone: bool) -> Claimed:
        priority = max(priorities := self._shares.unread[queue])
        lane, starts = {"in_queue": queue, "of_priority": priority, "most": most}, 1
        try:
            if most <= free:
                found = sorted(self._oldest.claim(db, **lane))
                at_once, ahead = found, list[Claim]()
            else:
                found = [claim for claim, _ in self._oldest.lock(db, **lane)]
                at_once, ahead = self._claim_first(db, found, free)
            starts = len(at_once) + len(ahead) if found else 1
        finally:
            self._shares.count({queue: starts})
        if starts >= len(found) and len(found) < most:
            priorities.remove(priority)
        if not priorities:
            del self._shares.unread[queue]
        return at_once, ahead

    def _claim_first(self, db: Session, locked: list[Claim], free: int) -> Claimed:
        """One for each free thread, and the next ones ahead. None passes a run that must wait for a thread."""
        at_once, ahead = locked[:free], list(takewhile(self._may_hold, locked[free:]))
        if len(at_once) + len(ahead) < len(locked):
            self._prefetch.slow_down()
        self._named.claim_locked(db, at_once, ahead)
        return at_once, ahead

    def _may_hold(self, claim: Claim) -> bool:
        return self._prefetch.may_hold(claim) and claim.queue not in self._scope.kept_from

    def _put_back(self, messages: list[Message]) -> None:
        self._redis.publish(messages, notify=True)
        self._shares.notice({message.queue: [message.priority] for message in messages})
