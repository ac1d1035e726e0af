"""How long a dispatch takes in an async app, beside Procrastinate."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterator

from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks import jobs
from benchmarks.rig import Rig
from benchmarks.rows import Row, compare_rates
from benchmarks.starting import DISPATCHES, WARM_UP
from taskflow.asgi import TaskFlow
from taskflow.ledger.messages.publisher import publisher
from tests.support.ledger import count_runs


def adispatching(rig: Rig) -> Iterator[Row]:
    """No worker runs, and each call commits by itself. TaskFlow's time includes publishing the last run to Redis."""
    total = rig.sized(DISPATCHES)

    async def rate(dispatch: Callable[..., Awaitable[object]], finish: Callable[[], object] = lambda: None) -> float:
        for number in range(WARM_UP):
            await dispatch(number=number)
        began = time.perf_counter()
        for number in range(total):
            await dispatch(number=number)
        finish()
        return total / (time.perf_counter() - began)

    def taskflow() -> float:
        with rig.site():
            os.environ.update(TASKFLOW_KEY=os.environ["APP_KEY"], TASKFLOW_REDIS_URL=rig.redis.url)
            TaskFlow(create_async_engine(rig.postgres.url(rig.database).replace("postgres:", "postgresql+asyncpg:", 1)))
            measured = asyncio.run(rate(jobs.stamp.adispatch, lambda: publisher().flush(30)))
            client = rig.redis.client
            published = sum(map(client.zcard, client.scan_iter("*default*", _type="zset")))
            assert count_runs() == published == WARM_UP + total, "a run was not recorded, or not published"
            return measured

    async def deferring() -> float:
        from benchmarks.peers.on_procrastinate import stamp_task

        async with stamp_task(rig.postgres.url(rig.database)) as stamp:
            return await rate(stamp.defer_async)

    def procrastinate() -> float:
        with rig.site():
            measured = asyncio.run(deferring())
            assert rig.sql("SELECT count(*) FROM procrastinate_jobs") == [(WARM_UP + total,)], "a job was not recorded"
            return measured

    rates = rig.medians(taskflow=taskflow, procrastinate=procrastinate)
    peer = "Procrastinate's `defer_async`"
    yield compare_rates("One `adispatch` after another", rates["taskflow"], peer, rates["procrastinate"], 1)
