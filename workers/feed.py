"""Where a worker's next runs come from: Redis, or the ledger itself when there is no Redis to ask."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import redis
from sqlalchemy import Update, bindparam, select, true
from sqlalchemy.orm import Session

from shared.queue.backlog import may_start
from shared.queue.jobs import known_jobs
from shared.queue.ledger import Claim, claiming, still
from shared.queue.limits import awaits_its_gate
from shared.queue.redis_queue import HELD, Message, redis_queues
from shared.queue.tables import QUEUED, runs, state_is
from shared.schema import among
from shared.settings import settings

log = logging.getLogger(__name__)
REDIS_REST_SECONDS = 3


@dataclass(frozen=True)
class Offer:
    """A claim that is worth trying."""

    statement: Update
    parameters: Mapping[str, Any]

    def claim(self, db: Session) -> list[Claim]:
        return sorted(map(Claim._make, db.connection().execute(self.statement, self.parameters).all()))


class Feed:
    def __init__(self, worker: str, only: Collection[str]) -> None:
        self.only = set(only)
        #: In the order in which they are next asked.
        self.queues = sorted(only or {job.queue_name for job in known_jobs().values()})
        self.served = runs.c.queue.in_(sorted(only)) if only else true()
        self.paused: set[str] = set()
        self.startable = may_start(known_jobs()) & ~awaits_its_gate()
        self._unread: set[str] = set()
        self._has_redis = settings().queue_connection == "redis"
        self._redis_failed_at: float | None = None
        candidates = select(runs.c.id).where(self.startable)
        named = candidates.where(among(runs.c.id, "ids"), still(QUEUED))
        # A run that has lost a worker goes through `offer_lost` alone, whatever a message says.
        ordinary = (runs.c.queue == bindparam("in_queue"), ~runs.c.lost)
        oldest = candidates.where(state_is(QUEUED), *ordinary).order_by(runs.c.run_at, runs.c.id)
        self._claim_oldest = claiming(oldest.limit(bindparam("most")), worker)
        self._claim_named = claiming(named.where(*ordinary), worker)
        self._claim_lost = claiming(named, worker)

    @property
    def uses_redis(self) -> bool:
        failed_at = self._redis_failed_at
        return self._has_redis and (failed_at is None or time.monotonic() - failed_at > REDIS_REST_SECONDS)

    def serves(self, queue: str) -> bool:
        return not self.only or queue in self.only

    def notice(self, queues: Iterable[str]) -> None:
        """Learn that these queues have work, whether or not any job declares them."""
        for queue in filter(self.serves, queues):
            self._unread.add(queue)
            if queue not in self.queues:
                self.queues.append(queue)

    def offer(self, room: Callable[[str], int]) -> Offer | None:
        """Take the queues in turn, so that a backlog in one holds up no other."""
        worth_asking = self._unread - self.paused
        wanted = {queue: most for queue in self.queues if queue in worth_asking and (most := room(queue)) > 0}
        if wanted and self.uses_redis:
            try:
                return self._from_redis(wanted)
            except redis.RedisError as error:
                self._rest_redis(error)
        for queue, most in wanted.items():
            return self._offer_from(queue, self._claim_oldest, most=most)
        return None

    def offer_lost(self, run_id: int) -> Offer:
        return Offer(self._claim_lost, {"ids": [run_id]})

    def settle(self, offer: Offer, claims: Sequence[Claim]) -> None:
        """Stop asking the ledger for a queue that had less than was asked for."""
        if len(claims) < offer.parameters.get("most", 0):
            self._unread.discard(offer.parameters["in_queue"])

    def publish(self, messages: Sequence[Message], *, ring: bool, first_in_line: bool = False) -> int:
        """Returns how many of the messages Redis did not have."""
        queues = {message.queue for message in messages}
        self.notice(queues)
        if messages and self.uses_redis:
            try:
                return redis_queues().publish(messages, ring=queues if ring else (), first_in_line=first_in_line)
            except redis.RedisError as error:
                self._rest_redis(error)
        return 0

    def listen(self, on_ring: Callable[[str], None]) -> None:
        """Call `on_ring`, from another thread, whenever someone publishes."""

        def relay() -> None:
            while True:
                try:
                    for name in redis_queues().listen():
                        if name == HELD or self.serves(name):
                            on_ring(name)
                except redis.RedisError:
                    time.sleep(1)  # meanwhile the sweeps find the work

        if self._has_redis:
            threading.Thread(target=relay, name="listener", daemon=True).start()

    def _from_redis(self, wanted: Mapping[str, int]) -> Offer | None:
        taken = redis_queues().take(wanted)
        if self._redis_failed_at is not None:
            self._redis_failed_at = None
            log.info("Redis is back.")
        for queue, most in wanted.items():
            if taken is None or queue != taken[0] or len(taken[1]) < most:
                self._unread.discard(queue)
            if taken and queue == taken[0]:
                return self._offer_from(queue, self._claim_named, ids=taken[1])
        return None

    def _offer_from(self, queue: str, statement: Update, **parameters: Any) -> Offer:
        self.queues.remove(queue)
        self.queues.append(queue)
        return Offer(statement, {"in_queue": queue, **parameters})

    def _rest_redis(self, error: redis.RedisError) -> None:
        if self._redis_failed_at is None:
            log.warning("Redis is unreachable, so this worker polls the ledger: %s", error)
        self._redis_failed_at = time.monotonic()
