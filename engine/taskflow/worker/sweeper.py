"""The sweep, which every worker process makes a few times a second, with no leader.

It publishes whatever may start, admits the runs that have waited at a gate, and wakes those whose wait is over.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from sqlalchemy import SmallInteger, Text, bindparam, exists, select
from sqlalchemy.orm import Session

from taskflow.admission.admitter import Admitter
from taskflow.database import reading
from taskflow.database.autocommit import execute_alone
from taskflow.database.for_each import ForEach
from taskflow.database.service_loop import ServiceLoop
from taskflow.jobs.attempt import Attempt
from taskflow.ledger.announcing import Queued
from taskflow.ledger.backlog import DUE_LANES, Lane, any_run
from taskflow.ledger.messages.redis_queues import Message
from taskflow.ledger.pauses import paused_queues
from taskflow.ledger.tables import IS_SUSPECT, QUEUED, SUSPENDED, runs, state_is
from taskflow.ledger.waking import BATCH
from taskflow.worker.redis_link import RedisLink
from taskflow.worker.scope import Scope
from taskflow.worker.waker import Waker

INTERVAL_SECONDS = 0.25
MAX_REFILL_SECONDS = 2
#: How many runs of a lane a sweep looks at first, unless there are so many lanes that it would be over `FIRST_ROWS`.
PAGE = 200
FIRST_ROWS = 2000
MAX_ROWS = 20_000
#: Two probes of indexes that are mostly empty, which spare a sweep its dearer questions.
_ANY_UNUSUAL = select(exists().where(IS_SUSPECT), exists().where(state_is(SUSPENDED)))


class Sweeper:
    def __init__(
        self,
        scope: Scope,
        redis: RedisLink,
        *,
        on_work: Callable[[Mapping[str, Iterable[int]]], None],
        on_suspects: Callable[[], None],
    ) -> None:
        """`on_work` is given the queues that have runs to start, and those runs' priorities."""
        self.loop = ServiceLoop("look for runs that may start", plan_once=True)
        self._scope = scope
        self._redis = redis
        self._on_work = on_work
        self._on_suspects = on_suspects
        self._waker = Waker()
        self._gates = Admitter(scope.served, scope.weights)
        self._due_at = self._rested_at = self._refill_at = 0.0
        self._lanes: set[Lane] = set()
        self._hurried = False
        head = select(runs.c.id, runs.c.queue, runs.c.run_at, runs.c.priority).where(state_is(QUEUED), scope.ordinary)
        head = head.order_by(runs.c.run_at, runs.c.id).limit(bindparam("most"))
        self._heads = ForEach(
            lambda in_queue, of_priority: head.where(runs.c.queue == in_queue, runs.c.priority == of_priority),
            in_queue=Text(),
            of_priority=SmallInteger(),
        )

    def hurry(self) -> None:
        """Sweep as soon as the last sweep has been rested from."""
        self._hurried = True
        self.loop.wake()

    def follow_up(self, attempt: Attempt) -> None:
        """An attempt's end may have made room at a gate, ended a workflow's wait, or queued a hook."""
        ended = attempt.claim
        if ended.gate:
            self._gates.note(ended.job, ended.gate)
        if self._waker.note(attempt) or ended.gate:
            self.loop.wake()
        if not self._redis.works and (ended.hooks or (attempt.outcome and attempt.outcome.wait.gathering)):
            self.hurry()

    def round(self) -> float:
        self._offer_woken(self._waker.follow_up())
        self._gates.admit(self._offer)
        if time.monotonic() >= self._next_sweep():
            self._sweep()
        return max(min(self._next_sweep(), self._waker.due_at(), self._gates.due_at()) - time.monotonic(), 0)

    def _next_sweep(self) -> float:
        return self._rested_at if self._hurried else self._due_at

    def _sweep(self) -> None:
        self._hurried = False
        self._redis.try_again()
        began = time.monotonic()
        lanes = [lane for lane in map(Lane._make, execute_alone(DUE_LANES, {})) if self._scope.serves(lane.queue)]
        [(suspects, suspended)] = execute_alone(_ANY_UNUSUAL, {})
        if lanes:
            with reading() as db:
                paused = paused_queues(db)
                lanes = [lane for lane in lanes if lane.queue not in paused]
                self._offer_lanes(db, {lane for lane in lanes if not lane.awaits_limit}, any_suspect=suspects)
        else:
            self._lanes = set()
        # Sweeping takes a small share of the worker's time, but must find a higher priority within a second.
        now = time.monotonic()
        self._rested_at = now + min(10 * (now - began), 2 * INTERVAL_SECONDS)
        self._due_at = max(now + INTERVAL_SECONDS, self._rested_at)
        self._offer_woken(self._waker.sweep() if suspended else [])
        if any(lane.awaits_limit for lane in lanes):
            self._gates.look()
            self._gates.admit(self._offer)
        self._gates.reconcile()

    def _offer_lanes(self, db: Session, ready: set[Lane], *, any_suspect: bool) -> None:
        if self._redis.works:
            self._refill_redis(db, ready)
        waiting = defaultdict(list)
        for lane in ready:
            waiting[lane.queue].append(lane.priority)
        self._on_work(waiting)
        if waiting and any_suspect and self._scope.isolates and any_run(db, self._scope.suspect):
            self._on_suspects()

    def _offer_woken(self, woken: Queued) -> None:
        self._offer([Message(run.id, run.queue, run.run_at, run.priority) for run in woken if not run.awaits_limit])
        self._hurried |= len(woken) >= BATCH or any(run.awaits_limit for run in woken)

    def _offer(self, messages: list[Message]) -> None:
        if messages:
            self._redis.publish(messages, notify=True)
        for queue, priority in {(message.queue, message.priority) for message in messages}:
            self._on_work({queue: [priority]})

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
            keys = [{"in_queue": lane.queue, "of_priority": lane.priority} for lane in lanes]
            messages = list(map(Message._make, self._heads.rows(db, keys, most=most)))
            # No notice: a worker that lacks the job would hear it first, and drop the message again.
            new = self._redis.publish(messages, notify=False, first_in_line=not known)
            found = Counter((message.queue, message.priority) for message in messages)
            in_queue = Counter(message.queue for message in messages)
            lacking = {queue for queue, count in new.items() if count > (in_queue[queue] - known[queue]) // 2}
            lanes = [lane for lane in lanes if lane.queue in lacking and found[lane.queue, lane.priority] == most]
            known = Counter[str]()
            for lane in lanes:
                known[lane.queue] += most
            if (further := min(4 * most, MAX_ROWS // (len(lanes) or 1))) <= most:
                return
            most = further
