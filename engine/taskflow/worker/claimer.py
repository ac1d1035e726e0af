"""A worker's Claim stage: its next runs come from Redis, or from the ledger itself when there is no Redis to ask.

Plain and async runs share their queues, but not their room. So it notes which kind is at the front of each queue, asks
for as many as that kind has room for, and looks behind a front that has none when that queue's turn comes.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain, filterfalse

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from taskflow.admission.starting import limited_jobs
from taskflow.database import after_commit
from taskflow.database.schema import among, unindexed
from taskflow.ledger.backlog import of_jobs
from taskflow.ledger.bookmarks import Lane, bookmarks, in_lane
from taskflow.ledger.claiming import Candidates, messages_for
from taskflow.ledger.claims import Claim
from taskflow.ledger.messages.redis_queues import Message
from taskflow.ledger.tables import QUEUED, runs, state_guard
from taskflow.worker.bypass import Bypass
from taskflow.worker.prefetch import MAX_RUNS, Prefetch
from taskflow.worker.redis_link import RedisLink
from taskflow.worker.room import Room
from taskflow.worker.scope import Scope
from taskflow.worker.shares import QueueShares
from taskflow.worker.suspects import Suspects

#: The runs that start at once, and those that are prefetched.
Claimed = tuple[list[Claim], list[Claim]]
#: Tries for some runs, in the caller's transaction. It is told if that is `alone`, with nothing else to commit.
Claiming = Callable[[Session, bool], Claimed]
#: To look behind a front reads its whole backlog. So looks in vain get only one part in so many of the time.
LOOK_RESTS = 30


class Claimer:
    def __init__(self, worker: str, scope: Scope, redis: RedisLink, prefetch: Prefetch) -> None:
        self.suspects = Suspects(worker, scope)
        self.bypass = Bypass(worker, prefetch, scope.serves)
        self._shares = QueueShares(scope)
        self._scope = scope
        self._redis = redis
        self._prefetch = prefetch
        #: Whether it is async, for each kind of run that this worker has, in the order in which they get a round.
        self._kinds = [False, True] if scope.async_jobs else [False]
        self._fronts: dict[str, bool] = {}
        self._look_at: dict[str, float] = {}
        startable = select(runs.c.id).where(scope.ordinary)
        oldest = startable.where(in_lane()).order_by(runs.c.run_at, runs.c.id)
        self._oldest = Candidates(oldest := oldest.limit(bindparam("most")), worker)
        is_async = of_jobs(scope.async_jobs, unindexed(runs.c.job))
        self._oldest_of_kind = {
            it: Candidates(oldest.where(is_async if it else ~is_async), worker) for it in self._kinds
        }
        named = startable.where(among(runs.c.id, "ids"), state_guard(QUEUED), among(runs.c.queue, "queues"))
        self._named = Candidates(named, worker)
        # A start that counts against a limit is noted in the transaction that claims it.
        self._uncounted = Candidates(named.where(~of_jobs(limited_jobs(counting_starts=True))), worker)

    def notice(self, queues: Mapping[str, Iterable[int]]) -> bool:
        """Learn, in any thread, that these queues have work of these priorities. Returns whether any is for it."""
        return self._shares.notice(queues)

    def choose(self, room: Room) -> Claiming | None:
        """None if nothing is worth a try beside the runs that the process has now."""
        self._shares.take_notice()
        if self.suspects.are_waiting and room.threads:
            return partial(self._claim_suspects, room)
        return self._of_either_kind(room)

    def has_more(self) -> bool:
        """Whether it is worth asking again at once."""
        return bool(self._shares.unread or self.bypass.queues) or self.suspects.are_waiting

    def _claim_suspects(self, room: Room, db: Session, _alone: bool) -> Claimed:
        """And others in the same round, so that looking for suspects cannot starve them."""
        suspects = self.suspects.claim(room, db)
        at_once, ahead = claiming(db, False) if (claiming := self._of_either_kind(room)) else ([], [])
        return suspects + at_once, ahead

    def _of_either_kind(self, room: Room) -> Claiming | None:
        self._kinds.reverse()
        return next(filter(None, (self._in_order(room, each) for each in self._kinds)), None)

    def _in_order(self, room: Room, is_async: bool) -> Claiming | None:
        # Prefetched runs would take each thread that comes free.
        most = room.of_kind(is_async) + (0 if self.suspects.are_waiting else self._prefetch.room())
        behind = self._with_runs_behind(room, is_async)

        unread = self._shares.unread
        of_the_kind = {queue: it for queue, it in self.bypass.queues.items() if self._scope.is_async(it) == is_async}
        lowest = {queue: it.priority for queue, it in of_the_kind.items()}

        def is_bypassed(queue: str) -> bool:
            """Whether its admitted runs, if it has any, all come after those of the bypass."""
            return queue in lowest and all(each < lowest[queue] for each in unread.get(queue, ()))

        def may_have_one() -> list[str]:
            found = (it for it in unread if self._fronts.get(it, is_async) == is_async or it in behind)
            return [*filterfalse(is_bypassed, found), *filter(is_bypassed, lowest)]

        while wanted := self._shares.next(room, most, may_have_one(), is_async=is_async):
            if is_bypassed(first := next(iter(wanted))):
                if of_the_kind[first].members and not room.of_kind(is_async, first):
                    return None  # a batch is not prefetched, and other queues' runs would take each free thread
                return partial(self._claim_from_lines, first, is_async, wanted[first], room)
            if first in behind:
                return partial(self._claim_behind, first, is_async, min(wanted[first], room.of_kind(is_async, first)))
            wanted = {queue: number for queue, number in wanted.items() if not (is_bypassed(queue) or queue in behind)}
            if (taken := self._redis.take(wanted, most, lowest)) is None:
                return partial(self._claim_oldest, first, is_async, wanted[first], room)
            left = most
            for queue, ids in taken.items():
                if len(ids) < min(wanted[queue], left):
                    self._shares.note_empty(queue, down_to=lowest.get(queue))
                left -= len(ids)
            if left < most:
                return partial(self._claim_named, {queue: ids for queue, ids in taken.items() if ids}, is_async, room)
        return None

    def _claim_named(
        self, taken: dict[str, list[int]], is_async: bool, room: Room, db: Session, alone: bool
    ) -> Claimed:
        place = {run_id: number for number, run_id in enumerate(chain(*taken.values()))}
        named = {"ids": list(place), "queues": list(taken)}
        # What cannot be claimed counts too, or such a queue would keep its turn.
        starts, claims = {queue: len(ids) for queue, ids in taken.items()}, list[Claim]()
        try:
            if len(place) <= room.of_any_kind(taken):
                claims = self._uncounted.claim(None, **named) if alone else []
                claims += self._named.claim(db, **named) if len(claims) < len(place) else []
                self._note_fronts(claims := sorted(claims, key=lambda claim: place[claim.run_id]))
                return claims, []
            claims = sorted(self._named.lock(db, **named), key=lambda each: place[each.run_id])
            at_once, ahead = self._claim_first(db, claims, room)
            if left := claims[len(at_once) + len(ahead) :]:
                after_commit(db, partial(self._put_back, messages_for(db, left)))
            for claim in left:
                starts[claim.queue] -= 1
            return at_once, ahead
        finally:
            self._count(starts, claims, is_async)

    def _claim_oldest(self, queue: str, is_async: bool, most: int, room: Room, db: Session, _alone: bool) -> Claimed:
        priority = max(self._shares.unread[queue])
        lane, starts = bookmarks().of_lane(Lane(queue, priority, False)) | {"most": most}, 1
        found: list[Claim] = []
        try:
            if most <= room.of_any_kind([queue]):
                self._note_fronts(found := sorted(self._oldest.claim(db, **lane)))
                at_once, ahead = found, list[Claim]()
            else:
                found = self._oldest.lock(db, **lane)
                at_once, ahead = self._claim_first(db, found, room)
            starts = len(at_once) + len(ahead) if found else 1
        finally:
            self._count({queue: starts}, found, is_async)
        if starts >= len(found) and len(found) < most:
            self._shares.note_empty(queue, down_to=priority)
        return at_once, ahead

    def _claim_from_lines(
        self, queue: str, is_async: bool, most: int, room: Room, db: Session, _alone: bool
    ) -> Claimed:
        if self.bypass.queues[queue].members:
            at_once, ahead = self.bypass.claim_batch(db, queue), list[Claim]()
        else:
            at_once, ahead = self._claim_first(db, self.bypass.lock_next(db, queue, most), room)
            if at_once or ahead:
                self.bypass.note_served(at_once + ahead)
        self._shares.count({queue: len(at_once) + len(ahead)}, is_async=is_async)
        return at_once, ahead

    def _claim_first(self, db: Session, locked: list[Claim], room: Room) -> Claimed:
        """Those that have room, and the next ones ahead. None passes a run that must wait."""
        at_once: list[Claim] = []
        ahead: list[Claim] = []
        for claim in locked:
            if room.take(claim):
                at_once.append(claim)
            elif len(ahead) < MAX_RUNS and self._may_hold(claim):
                ahead.append(claim)
            else:
                self._prefetch.slow_down()
                break
        self._note_fronts(locked[: len(at_once) + len(ahead) + 1])
        self._named.claim_locked(db, at_once, ahead)
        return at_once, ahead

    def _count(self, starts: Mapping[str, int], found: list[Claim], is_async: bool) -> None:
        """Against the kind that was found, since a round for one kind may find the other at a front."""
        self._shares.count(starts, is_async=self._scope.is_async(found[0]) if found else is_async)

    def _note_fronts(self, seen: list[Claim]) -> None:
        """The last run seen in a queue is its front, or the best guess at it."""
        if self._scope.async_jobs:
            self._fronts |= {queue: self._scope.is_async(it) for queue, it in {it.queue: it for it in seen}.items()}

    def _with_runs_behind(self, room: Room, is_async: bool) -> set[str]:
        """The queues in which it is time to look for this kind, since the front is of the other and has no room."""
        if not self._fronts:
            return set()
        now, unread = time.monotonic(), self._shares.unread
        self._fronts = {queue: kind for queue, kind in self._fronts.items() if queue in unread}
        self._look_at = {queue: due for queue, due in self._look_at.items() if due > now}
        others = (queue for queue, kind in self._fronts.items() if kind != is_async and queue not in self._look_at)
        return {it for it in others if room.of_kind(is_async, it) and not room.of_kind(not is_async, it)}

    def _claim_behind(self, queue: str, is_async: bool, most: int, db: Session, _alone: bool) -> Claimed:
        began, found = time.monotonic(), list[Claim]()
        try:
            for priority in sorted(self._shares.unread[queue], reverse=True):
                lane = bookmarks().of_lane(Lane(queue, priority, False)) | {"most": most}
                if found := sorted(self._oldest_of_kind[is_async].claim(db, **lane)):
                    break
            return found, []
        finally:
            self._shares.count({queue: len(found) or most}, is_async=is_async)  # a look in vain uses up its turn
            if not found:
                self._look_at[queue] = began + LOOK_RESTS * len(self._fronts) * (time.monotonic() - began)

    def _may_hold(self, claim: Claim) -> bool:
        return self._prefetch.may_hold(claim) and claim.queue not in self._scope.kept_from

    def _put_back(self, messages: list[Message]) -> None:
        self._redis.publish(messages, notify=True)
        self._shares.notice({message.queue: [message.priority] for message in messages})
