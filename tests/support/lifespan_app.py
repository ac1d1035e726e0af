"""A host with a lifespan, which opens what its jobs use. It does whatever is wrong that LIFESPAN names."""

import asyncio
import os
import threading
from contextlib import asynccontextmanager
from pathlib import Path

from taskflow import job
from tests.support.jobs import hold, note
from workers.host import service

opened = {}


async def break_on_request():
    while not Path(f"{os.getpid()}.break").exists():
        await asyncio.sleep(0.02)
    raise ConnectionError("the feed has closed")


@asynccontextmanager
async def lifespan():
    if os.environ.get("LIFESPAN") == "fail" or Path("fail").exists():
        threading.Thread(target=threading.Event().wait).start()
        raise ConnectionError("redis://app:hunter2@cache is away")
    opened.update(pid=os.getpid(), loop=asyncio.get_running_loop())
    note("events", f"{os.getpid()} entered")
    try:
        async with asyncio.TaskGroup() as group:
            feed = group.create_task(break_on_request())
            yield
            feed.cancel()
    finally:
        opened.clear()
        note("events", f"{os.getpid()} left")


class WithLifespan(type(service)):
    def lifespan(self):
        return lifespan()


host = WithLifespan()


def use() -> int:
    assert opened["pid"] == os.getpid()
    note("events", f"{os.getpid()} ran")
    return os.getpid()


@job("uses:loop", tries=1)
async def on_the_loop() -> int:
    assert opened["loop"] is asyncio.get_running_loop()
    return use()


@job("uses:child", tries=1, isolated=True)
async def in_a_child() -> int:
    assert opened["loop"] is asyncio.get_running_loop()
    return use()


@job("uses:held", tries=1)
def held() -> int:
    note("held", "started")
    hold("held")
    return use()
