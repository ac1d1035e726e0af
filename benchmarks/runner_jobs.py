"""Apart from `jobs.py`, since a worker that has an isolated job loads the app once more."""

import asyncio

from benchmarks import work
from taskflow import job

isolated = job("bench:isolated", isolated=True)(work.stamp)


@job("bench:wait")
async def wait(number: int) -> None:
    work.stamp(number)
    await asyncio.sleep(3600)
