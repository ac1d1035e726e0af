"""The second floor: `on_nothing.py` with the main guarantees, each in the least code that gives it.

What runs carry is encrypted and checked. A claim respects pauses, and a finish is fenced and timed. A caller never
waits for Redis, nor a claim for a job, and the event loop runs only tasks. It has no timeouts, retries or limits.
"""

import asyncio
import hashlib
import json
import sys
import threading
import time
from collections.abc import Callable
from contextvars import Context
from queue import SimpleQueue
from typing import Any

from cryptography.fernet import Fernet
from pydantic import TypeAdapter

from benchmarks import work
from benchmarks.peers.on_nothing import BATCH, OLDEST, Bare, serve

#: As many as a worker has by default.
ASYNC_RUNS = 8
_CIPHER, _ARGUMENTS = Fernet(b"0" * 43 + b"="), TypeAdapter(dict[str, int])
_CLAIM = """
    UPDATE taskflow_runs SET state = 'running', worker = 'bare', token = token + 1, attempt = 1, started_at = now()
    WHERE id = ANY ({}) AND state || '' = 'queued' AND NOT EXISTS (SELECT FROM taskflow_switches WHERE name = queue)
    RETURNING id, token, arguments, job, tries, failures, timeout
"""
_FINISH = """
    UPDATE taskflow_runs SET state = 'done', started_at = to_timestamp(began), finished_at = to_timestamp(ended)
    FROM json_to_recordset(%s) AS given(run bigint, fence int, began float, ended float)
    WHERE id = run AND token = fence
"""
_STEP = """
    INSERT INTO taskflow_steps (run_id, name, kind, origin, value, position, after, started_at, finished_at)
    SELECT id, %s, 'step', %s, %s, %s, 0, now(), now() FROM taskflow_runs WHERE id = %s AND token = 0 FOR NO KEY UPDATE
    ON CONFLICT (run_id, name) DO UPDATE SET value = excluded.value RETURNING finished_at
"""


class Least(Bare):
    def __init__(self, database_url: str, redis_url: str) -> None:
        super().__init__(database_url, redis_url)
        self._to_publish = _in_a_thread(self.publish)

    def stored(self, number: int) -> str:
        return _sealed({"number": number})

    def dispatch(self, number: int) -> None:
        self._to_publish(self.record(number))

    def steps(self, count: int) -> None:
        run_id = self.record(0)
        for number in range(count):
            origin = _sealed([__name__, "step", {"number": hashlib.blake2b(repr(number).encode()).hexdigest()[:16]}])
            value = _sealed(work.step(number))
            self.cursor.execute(_STEP, [f"step-{number}", origin, value, number, run_id]).fetchall()

    def listen(self) -> None:
        to_run = _in_a_thread(lambda stored: work.stamp(**_opened(stored)))

        def claim(_: object) -> None:
            for run_id in self.take():
                for _id, _token, stored, *_policy in self.cursor.execute(_CLAIM.format("%s"), [[run_id]]):
                    to_run(stored)

        to_claim = _in_a_thread(claim)
        for notice in self.notices():
            to_claim(notice)

    def drain(self) -> None:
        """Of `async def` jobs. Each has a task and a context of its own, and a line in the log."""
        loop, ended = asyncio.new_event_loop(), SimpleQueue[list[dict[str, Any]]]()
        threading.Thread(target=loop.run_forever, daemon=True).start()

        async def attempt(run: dict[str, Any], arguments: dict[str, int], last_of: list[dict[str, Any]] | None) -> None:
            work.stamp(**arguments)
            run["ended"] = time.time()
            if last_of:
                ended.put(last_of)

        def start(runs: list[dict[str, Any]], arguments: list[dict[str, int]]) -> None:
            for run, its in zip(runs, arguments, strict=True):
                loop.create_task(attempt(run, its, runs if run is runs[-1] else None), context=Context())

        while claimed := self.cursor.execute(_CLAIM.format(f"ARRAY({OLDEST})")).fetchall():
            done = []
            for first in range(0, BATCH, ASYNC_RUNS):
                if some := claimed[first : first + ASYNC_RUNS]:
                    runs = [{"run": each[0], "fence": each[1], "began": time.time()} for each in some]
                    loop.call_soon_threadsafe(start, runs, [_opened(each[2]) for each in some])
                    done += ended.get(timeout=60)
            self.cursor.execute(_FINISH, [json.dumps(done)])
            lines = [f"Done in {it['ended'] - it['began']:.3f} s. run_id={it['run']}\n" for it in done]
            sys.stderr.write("".join(lines))


def _sealed(value: object) -> str:
    return _CIPHER.encrypt(json.dumps(value).encode()).decode()


def _opened(stored: str) -> dict[str, int]:
    return _ARGUMENTS.validate_json(_CIPHER.decrypt(stored))


def _in_a_thread(function: Callable[[Any], object]) -> Callable[[Any], None]:
    """What hands a value to a thread, which calls the function with it."""
    waiting = SimpleQueue[Any]()

    def call_on() -> None:
        while True:
            function(waiting.get())

    threading.Thread(target=call_on, daemon=True).start()
    return waiting.put


if __name__ == "__main__":
    serve(Least)
