"""The sweep, which every worker process makes a few times a second, with no leader.

It finds whatever is due in the ledger, and makes sure that Redis has it.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from taskflow.database import reading
from taskflow.database.for_each import ForEach
from taskflow.ledger.backlog import any_run
from taskflow.ledger.bookmarks import LANE_KEY, Lane, bookmarks, in_lane, move_bookmarks
from taskflow.ledger.messages.redis_queues import Message, Place
from taskflow.ledger.pauses import paused_queues
from taskflow.ledger.tables import runs
from taskflow.worker.redis_link import RedisLink
from taskflow.worker.scope import Scope

INTERVAL_SECONDS = 0.25
MAX_REFILL_SECONDS = 2
#: How many runs of a lane a sweep looks at first, unless there are so many lanes that it would be over `FIRST_ROWS`.
PAGE = 200
FIRST_ROWS = 2000
MAX_ROWS = 20_000


class Backlog(NamedTuple):
    #: The queues that have runs to start, with those runs' priorities.
    ready: Mapping[str, Iterable[int]]
    any_at_gates: bool
    any_suspects: bool


class Sweeper:
    def __init__(self, scope: Scope, redis: RedisLink) -> None:
        self.redis = redis
        #: Whether to sweep as soon as the last sweep has been rested from.
        self.hurried = False
        self._scope = scope
        self._due_at = self._rested_at = self._refill_at = 0.0
        self._lanes: set[Lane] = set()
        #: For each queue, how far the workers had taken messages when Redis last lacked some.
        self._taken_until: dict[str, Place] = {}
        head = select(runs.c.id, runs.c.queue, runs.c.run_at, runs.c.priority).where(scope.ordinary)
        head = head.order_by(runs.c.run_at, runs.c.id).limit(bindparam("most"))
        self._heads = ForEach(lambda **key: head.where(in_lane(**key)), **LANE_KEY)

    def due_at(self) -> float:
        return self._rested_at if self.hurried else self._due_at

    def sweep(self) -> Backlog:
        self.hurried = False
        self.redis.try_again()
        began, ready = time.monotonic(), defaultdict(list)
        marks = move_bookmarks()
        lanes = [lane for lane in marks.due_lanes() if self._scope.serves(lane.queue)]
        if lanes:
            with reading() as db:
                paused = paused_queues(db)
                lanes = [lane for lane in lanes if lane.queue not in paused]
                for lane in (admitted := {lane for lane in lanes if not lane.awaits_limit}):
                    ready[lane.queue].append(lane.priority)
                if self.redis.works:
                    self._refill_redis(db, admitted)
                suspects = bool(ready and marks.any_suspects and any_run(db, self._scope.suspect))
        else:
            self._lanes, suspects = set(), False
        # Sweeping takes a small share of the worker's time, but must find a higher priority within a second.
        now = time.monotonic()
        self._rested_at = now + min(10 * (now - began), 2 * INTERVAL_SECONDS)
        self._due_at = max(now + INTERVAL_SECONDS, self._rested_at)
        return Backlog(ready, any(lane.awaits_limit for lane in lanes), suspects)

    def _refill_redis(self, db: Session, lanes: set[Lane]) -> None:
        """While that is dear, only a queue with a new lane is looked at in every sweep."""
        began, known, self._lanes = time.monotonic(), self._lanes, lanes
        if began < self._refill_at:
            changed = {lane.queue for lane in lanes - known}
            self._publish_heads(db, [lane for lane in lanes if lane.queue in changed])
        else:
            self._publish_heads(db, list(lanes))
            self._refill_at = began + min(20 * (time.monotonic() - began), MAX_REFILL_SECONDS)

    def _publish_heads(self, db: Session, lanes: list[Lane]) -> None:
        """Make sure that Redis has the runs whose turn is next, and read further where it lacks most.

        So a message that was lost, or never sent, is there before it is needed, and a backlog costs nothing.
        """
        most, known = min(max(FIRST_ROWS // (len(lanes) or 1), 1), PAGE), Counter[str]()
        while lanes:
            keys = list(map(bookmarks().of_lane, lanes))
            messages = list(map(Message._make, self._heads.rows(db, keys, most=most)))
            # No notice: a worker that lacks the job would hear it first, and drop the message again.
            new = self.redis.publish(messages, notify=False, first_in_line=not known)
            found = Counter((message.queue, message.priority) for message in messages)
            in_queue = Counter(message.queue for message in messages)
            lacking = {queue for queue, count in new.items() if count > (in_queue[queue] - known[queue]) // 2}
            lanes = [lane for lane in lanes if lane.queue in lacking and found[lane.queue, lane.priority] == most]
            if lanes and not known:
                on_their_way = self._being_claimed({lane.queue: in_queue[lane.queue] for lane in lanes}, messages)
                lanes = [lane for lane in lanes if lane.queue not in on_their_way]
            known = Counter[str]()
            for lane in lanes:
                known[lane.queue] += most
            if (further := min(4 * most, MAX_ROWS // (len(lanes) or 1))) <= most:
                return
            most = further

    def _being_claimed(self, sizes: Mapping[str, int], heads: Iterable[Message]) -> set[str]:
        """The queues that lack their heads only since busy workers have taken those, and have yet to commit.

        Such a queue has more behind them. A head that had been taken by the last look too is lost after all.
        """
        before, self._taken_until = self._taken_until, self.redis.places_at(sizes)
        return self._taken_until.keys() - {it.queue for it in heads if it.place < before.get(it.queue, it.place)}
