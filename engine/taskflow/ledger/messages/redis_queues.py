"""The queues in Redis: for each, a sorted set of the ids of runs that may start, in their order.

The ledger is the truth, so a message needs no acknowledgement. A set holds an id once, so publishing
it again is harmless, which is all that recovering from a loss takes.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from sqlalchemy import func, select

from taskflow.database import on_postgresql
from taskflow.database.autocommit import execute_alone
from taskflow.database.schema import LEDGER_SCHEMA
from taskflow.hosting import settings
from taskflow.hosting.current import per_host
from taskflow.hosting.keys import subkey

#: Notified in place of a queue's name when runs wait at a gate.
AT_A_GATE = "!gate"
# Longer than any wait, and small enough for a score to keep its milliseconds.
_PRIORITY_SECONDS = 1e10
_PROBE = "!probe"
TIMEOUT_SECONDS = 1
# These bound a queue that no worker reads. What they drop is published again when its turn comes.
MAX_MESSAGES = 1_000_000
IDLE_SECONDS = 86400
_WHERE_THE_LEDGER_IS = select(func.concat(func.current_database(), ".", LEDGER_SCHEMA).label("place"))

# Its arguments are the most ids to take in all, and then for each key the most ids and the highest score.
_TAKE = """
local left, taken = tonumber(ARGV[1]), {}
for i, key in ipairs(KEYS) do
    local most = math.min(ARGV[2 * i], left, redis.call("ZCOUNT", key, "-inf", ARGV[2 * i + 1]))
    local popped, ids = most > 0 and redis.call("ZPOPMIN", key, most) or {}, {}
    for j = 1, #popped, 2 do ids[#ids + 1] = popped[j] end
    taken[i], left = table.concat(ids, " "), left - #ids
    if left == 0 then break end
end
return taken
"""

#: A score and a run's id, by which a queue is sorted.
Place = tuple[float, int]


class Message(NamedTuple):
    run_id: int
    queue: str
    run_at: datetime
    priority: int = 0

    @property
    def score(self) -> float:
        return self.run_at.timestamp() - self.priority * _PRIORITY_SECONDS

    @property
    def place(self) -> Place:
        return self.score, self.run_id


class RedisQueues:
    def __init__(self, client: redis.Redis, namespace: str, ledger: Callable[[], str] = lambda: "") -> None:
        """`namespace` keeps apart the installations that share a server, and `ledger` those that share a key too.

        That is asked only once a queue is used, since `prefix` and `probe` must work while the database is away.
        """
        self.prefix = f"taskflow:{namespace}:"
        self.client = client
        self._take = client.register_script(_TAKE)
        self._ledger = cache(ledger)

    def publish(
        self, messages: Iterable[Message], *, notify: Iterable[str] = (), first_in_line: bool = False
    ) -> dict[str, int]:
        """Add the messages and wake the workers of the queues in `notify`. Returns how many were new in each queue.

        If they are `first_in_line` in the ledger, any message before them is of a run that has gone, and is dropped.
        """
        by_queue: dict[str, dict[str, float]] = defaultdict(dict)
        for message in messages:
            # Padded, because Redis orders equal scores as text.
            by_queue[message.queue][f"{message.run_id:015}"] = message.score
        pipeline = self.client.pipeline(transaction=False)
        for queue, members in by_queue.items():
            pipeline.zadd(self._key(queue), members)
        for name in notify:
            pipeline.publish(self._channel(name), name)
        for queue, members in by_queue.items():
            key = self._key(queue)
            if first_in_line:
                pipeline.zremrangebyscore(key, "-inf", f"({min(members.values())}")
            pipeline.zremrangebyrank(key, MAX_MESSAGES, -1)
            pipeline.expire(key, IDLE_SECONDS)
        return dict(zip(by_queue, pipeline.execute(), strict=False))

    def take(self, wanted: Mapping[str, int], most: int, lowest: Mapping[str, int] = {}) -> dict[str, list[int]]:
        """Remove up to the wanted number of ids from each of these queues in turn, until there are `most`.

        For some queues, `lowest` has a priority below which nothing is taken.
        """
        limits = (each for queue, number in wanted.items() for each in (str(number), _highest_score(lowest.get(queue))))
        taken = self._take(keys=list(map(self._key, wanted)), args=[most, *limits])
        return {queue: list(map(int, ids.split())) for queue, ids in zip(wanted, taken, strict=False)}

    def places_at(self, ranks: Mapping[str, int]) -> dict[str, Place]:
        """For each of these queues that is long enough, the place of the message with so many before it."""
        pipeline = self.client.pipeline(transaction=False)
        for queue, rank in ranks.items():
            pipeline.zrange(self._key(queue), rank, rank, withscores=True)
        found = zip(ranks, pipeline.execute(), strict=True)
        return {queue: (score, int(run_id)) for queue, messages in found for run_id, score in messages}

    def listen(self) -> Iterator[str]:
        """Yield each name that is notified, until the connection fails."""
        with self.client.pubsub(ignore_subscribe_messages=True) as subscription:
            subscription.subscribe(self._channel())
            while True:
                message = subscription.get_message(timeout=10)
                if message is None:
                    subscription.ping()  # the only way to notice a server that vanished without a word
                elif message["type"] == "message":
                    yield message["data"].decode()

    def probe(self) -> None:
        """Raise unless Redis does all that workers ask of it. One that is full or a replica still answers pings."""
        self.publish([Message(0, _PROBE, datetime.now(UTC))], notify=[_PROBE])
        self.take({_PROBE: 1}, 1)

    def size(self, queue: str) -> int:
        return self.client.zcard(self._key(queue))

    def _key(self, queue: str) -> str:
        return f"{self._prefix_of(queue)}queue:{queue}"

    def _channel(self, name: str = "") -> str:
        """Channels are shared by all the databases of a server."""
        return f"{self._prefix_of(name)}{self.client.get_connection_kwargs().get('db', 0)}"

    def _prefix_of(self, name: str) -> str:
        return self.prefix + (f"{_PROBE}:" if name == _PROBE else self._ledger())


def _highest_score(priority: int | None) -> str:
    return "+inf" if priority is None else f"({(1 - priority) * _PRIORITY_SECONDS}"


@per_host
def redis_queues() -> RedisQueues:
    url = str(settings().redis_url)
    client = redis.Redis.from_url(
        url,
        socket_timeout=TIMEOUT_SECONDS,
        socket_connect_timeout=TIMEOUT_SECONDS,
        retry=Retry(NoBackoff(), 0),
        **_tls_defaults(url),
    )
    return RedisQueues(client, subkey("redis").hex()[:8], _ledger)


def _tls_defaults(url: str) -> dict[str, bool]:
    """Before 6.0, redis-py takes any server's certificate for this one's unless it is told to check the name."""
    parts = urlsplit(url)
    is_verified = parse_qs(parts.query).get("ssl_cert_reqs") != ["none"]
    return {"ssl_check_hostname": is_verified} if parts.scheme == "rediss" else {}


def _ledger() -> str:
    """By what the server calls it, since processes may reach it at different addresses."""
    if not on_postgresql():
        return ""
    [(place,)] = execute_alone(_WHERE_THE_LEDGER_IS, {})
    return f"{hashlib.sha256(place.encode()).hexdigest()[:8]}:"
