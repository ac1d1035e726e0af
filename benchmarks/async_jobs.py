"""Apart from `jobs.py`, since a worker that has both kinds of job does more for each claim."""

from benchmarks import work
from taskflow import job


@job("bench:stamp-async")
async def stamp(number: int) -> None:
    work.stamp(number)
