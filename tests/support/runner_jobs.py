"""Isolated and async jobs for real workers. Only the tests of the runners load them, since a fork server costs time."""

import asyncio
import atexit
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from sqlalchemy import text

from taskflow import current_run, job
from taskflow.database import transaction
from tests.support.crashes import eat, segfault
from tests.support.gil import hold_the_gil
from tests.support.jobs import hold, note, quick, write_effect

MODULES = "tests.support.jobs,tests.support.runner_jobs"


def start_a_program():
    note(
        "program", subprocess.check_output("timeout 600 sleep 600 >/dev/null & echo $!", shell=True, text=True).strip()
    )
    time.sleep(1.5)  # by when the fork server has seen it


def sleep_and_clean_up():
    try:
        time.sleep(600)
    finally:
        note("cleaned-up", current_run().id)


def leave_work_behind():
    threading.Timer(0.2, note, ["left", "thread"]).start()
    atexit.register(note, "left", "atexit")
    quick.dispatch()


def lock_and_wait():
    with transaction() as db:
        db.execute(text("SELECT pg_advisory_xact_lock(1), pg_sleep(600)"))


WAYS = {
    "return": lambda: None,
    "raise": lambda: next(iter([])),
    "segfault": segfault,
    "hang": lambda: hold_the_gil(600),
    "sleep": sleep_and_clean_up,
    "eat": lambda: eat(2000),
    "feed a program": lambda: subprocess.run(
        [sys.executable, "-c", "x = b'x' * 400_000_000; input()"], stdin=os.pipe()[0]
    ),
    "crash beside a program": lambda: (start_a_program(), segfault()),
    "leave work behind": leave_work_behind,
    "lock": lock_and_wait,
    "move": lambda: os.chdir("/"),
    "hold": lambda: hold("apart"),
}


@job("test:apart", max_memory="300MB", tries=1)
def apart(way: str) -> tuple[int, str]:
    note("apart", f"{current_run().id} {os.getpid()}")
    print(f"about to {way}")
    current_run().progress(1, of=2)
    folder = str(Path.cwd())
    WAYS[way]()
    return os.getpid(), folder


@job("test:apart-completing", isolated=True)
def apart_completing(crash: bool) -> str:
    with current_run().completing() as db:
        write_effect(db)
    time.sleep(1)  # the worker's monitor sees that the run is no longer running
    return segfault() if crash else "after the commit"


@job("test:apart-flow", isolated=True, tries=2, backoff=0)
async def apart_flow() -> list[str]:
    """Each step is progress, so it can crash more often than it has tries."""
    run, seen = current_run(), []
    for name in "abc":
        await run.step(name, note, "steps", name)
        if not Path(f"{name}.crashed").exists():
            Path(f"{name}.crashed").touch()
            segfault()
    try:
        await run.using(timeout=0.2).step("slow", hold_the_gil, 600)
    except TimeoutError:
        seen.append("timed out")
    await run.sleep("nap", 0.1)
    return seen


@job("test:wait", tries=2, backoff=0)
async def wait(name: str = "wait") -> None:
    note(name, os.getpid())
    try:
        while not Path(f"{name}.released").exists():
            await asyncio.sleep(0.5)
    except asyncio.CancelledError:
        note("cancelled", current_run().id)
        raise


@job("test:wait-in-turn", concurrency=2)
async def wait_in_turn() -> None:
    note("turns", "in")
    await asyncio.sleep(0.1)
    note("turns", "out")


@job("test:leak", tries=1)
def leak(megabytes: int) -> int:
    eat(megabytes)
    return os.getpid()


@job("test:no-memory", tries=1)
def no_memory() -> None:
    bytearray(1 << 60)


@job("test:move", tries=1)
def move(held: bool) -> str:
    here = Path.cwd()
    (here / "elsewhere").mkdir(exist_ok=True)
    note("moving", os.getpid())
    os.chdir("elsewhere")
    (here / "moved").touch()
    while held and not (here / "move.released").exists():
        time.sleep(0.02)
    return Path.cwd().name


@job("test:where")
def where() -> str:
    return str(Path.cwd())


@job("test:hungry", tries=2)
def hungry() -> None:
    """As a container's limit does, it ends every process of its worker."""
    time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)
