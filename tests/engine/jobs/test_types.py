"""What a user's type checker sees."""

import re
from pathlib import Path

import pytest

from tests.support.site import ROOT

mypy = pytest.importorskip("mypy.api")
PROGRAM = """
import asyncio
from typing import assert_type
from taskflow import Job, Part, RunFailed, current_async_run, current_run, job

@job("price")
def price(order: int, *, rush: bool = False) -> float: return 1.0

@job("name")
async def name(order: int) -> str: return ""

@job("index", batch=500, batch_wait=2)
def index(products: list[int]) -> list[str | Exception]: return []

@job("embed", batch=9, queue="slow")
async def embed(texts: list[str]) -> list[float]: return []

@job("maybe", batch=9)
def maybe(products: list[int]) -> list[int] | None: return None

@job("count", batch=9)
def count(products: list[int]) -> None: ...

def batches() -> None:
    assert_type(index.dispatch(7) + index.dispatch(products=7) + index.using(delay=1).dispatch(7), int)
    assert_type(index.part(7), Part[str])
    assert_type(embed.using(tries=1).part("a"), Part[float])
    assert_type(maybe.part(7), Part[int | None])
    assert_type(count.part(7), Part[None])
    index.dispatch([7])  # wrong
    embed.part(texts=7)  # wrong

def double(number: int) -> int: return 2 * number
async def fetch(url: str) -> bytes: return b""

def flow() -> None:
    run = current_run()
    assert_type(run.step("a", double, 1), int)
    assert_type(run.using(tries=2).commit("b", lambda db: "text"), str)
    assert_type(run.call("c", name.using(queue="slow").part(1)), str)
    assert_type(run.gather("d", [price.part(1)]), list[float])
    assert_type(run.gather("e", [price.part(1)], allow_failures=True), list[float | RunFailed])
    run.step("f", double, "one")  # wrong
    price.part(order="one")  # wrong
    price.dispatch(1, True)  # wrong
    price.using(delay=1).dispatch()  # wrong

async def async_flow() -> None:
    run = current_async_run()
    assert_type(await current_run().step("a", fetch, ""), bytes)
    assert_type(await run.step("b", fetch, ""), bytes)
    assert_type(await asyncio.create_task(run.using(tries=2).step("c", double, 1)), int)
    assert_type(await run.call("d", price.part(1)), float)
    assert_type(await run.gather("e", [name.part(1)]), list[str])
    assert_type(await price.adispatch(1), int)
    await price.adispatch("one")  # wrong

anything: tuple[Job[...], Job[...], Part] = price, index, price.part(1)
"""
# A job's types depend on none of these, and reading them is most of mypy's work.
SKIPPED = "alembic click cryptography django flask opentelemetry psycopg pydantic redis rich sqlalchemy"


def test_parameters_and_results_are_known():
    Path("program.py").write_text(PROGRAM)
    skipped = ",".join(f"{each}.*" for each in SKIPPED.split())
    Path("mypy.ini").write_text(f"[mypy]\nmypy_path = {ROOT}/engine\n[mypy-{skipped}]\nfollow_imports = skip\n")
    report, _, _ = mypy.run(["program.py", "--follow-imports=silent", "--cache-dir=/dev/null"])
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line}
    assert set(map(int, re.findall(r"program.py:(\d+): error", report))) == wrong, report
