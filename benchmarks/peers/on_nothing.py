"""The floor: only the statements that TaskFlow's guarantees need, on its tables and its driver, with no engine.

`python -m benchmarks.peers.on_nothing DATABASE_URL REDIS_URL COMMAND` is a worker.
"""

import sys
from collections.abc import Iterator

import psycopg
import redis

from benchmarks import work

BATCH = 1000
#: As long as a small encrypted value.
_SEALED = "{:0100}"
_INSERT = """
    INSERT INTO taskflow_runs (job, queue, arguments, created_at, run_at) VALUES ('bare', 'bare', %s, now(), now())
    RETURNING id
"""
_RUNNING = "UPDATE taskflow_runs SET state = 'running', worker = 'bare', token = 1, started_at = now()"
OLDEST = f"""
    SELECT id FROM taskflow_runs WHERE state = 'queued' AND queue = 'bare' AND priority = 0 AND NOT awaits_limit
    ORDER BY run_at, id LIMIT {BATCH} FOR UPDATE SKIP LOCKED
"""
_STEP = """
    INSERT INTO taskflow_steps (run_id, name, kind, origin, value, position, after, started_at, finished_at)
    SELECT id, %s, 'step', %s, %s, %s, 0, now(), now() FROM taskflow_runs WHERE id = %s AND token = 0 FOR KEY SHARE
"""


class Bare:
    def __init__(self, database_url: str, redis_url: str) -> None:
        self.cursor = psycopg.connect(database_url, autocommit=True).cursor()
        self._redis = redis.Redis.from_url(redis_url)

    def close(self) -> None:
        self.cursor.connection.close()

    def stored(self, number: int) -> str:
        return _SEALED.format(number)

    def record(self, number: int) -> int:
        return int(self.cursor.execute(_INSERT, [self.stored(number)]).fetchall()[0][0])

    def dispatch(self, number: int) -> None:
        self.publish(self.record(number))

    def publish(self, run_id: int) -> None:
        self._redis.pipeline(transaction=False).zadd("bare", {str(run_id): 0}).publish("bare", "").execute()

    def notices(self) -> Iterator[object]:
        subscription = self._redis.pubsub(ignore_subscribe_messages=True)
        subscription.subscribe("bare")
        return iter(subscription.listen())

    def take(self) -> list[int]:
        return [int(run_id) for run_id, _ in self._redis.zpopmin("bare")]

    def fill(self, total: int) -> None:
        self.cursor.executemany(_INSERT, [[self.stored(each)] for each in range(total)])

    def steps(self, count: int) -> None:
        run_id = self.record(0)
        for number in range(count):
            value = _SEALED.format(work.step(number))
            self.cursor.execute(_STEP, [f"step-{number}", value * 2, value, number, run_id])

    def listen(self) -> None:
        """Claim each run as it is published."""
        for _ in self.notices():
            for run_id in self.take():
                claimed = self.cursor.execute(f"{_RUNNING} WHERE id = %s RETURNING arguments", [run_id])
                work.stamp(int(claimed.fetchall()[0][0]))

    def drain(self) -> None:
        """Record the start and the end of a thousand runs at a time."""
        claim = f"{_RUNNING} WHERE id = ANY (ARRAY({OLDEST})) RETURNING id, arguments"
        while claimed := self.cursor.execute(claim).fetchall():
            for _, arguments in claimed:
                work.stamp(int(arguments))
            ids = "{" + ",".join(str(run_id) for run_id, _ in claimed) + "}"
            finish = "UPDATE taskflow_runs SET state = 'done', finished_at = now() WHERE id = ANY (%s::bigint[])"
            self.cursor.execute(finish, [ids])


def serve(floor: type[Bare]) -> None:
    {"listen": floor.listen, "drain": floor.drain}[sys.argv[3]](floor(*sys.argv[1:3]))


if __name__ == "__main__":
    serve(Bare)
