"""The jobs of the soak. Each run commits one row of `effects`, together with its finish or with a step."""

import asyncio
import logging
import os
import signal
import socket
import time
from contextlib import ExitStack, suppress

import psycopg
from sqlalchemy import text

from taskflow import Limit, Permanent, current_run, job
from taskflow.database.pools import current_pool
from taskflow.jobs.definition import JobOptions
from tests.support.crashes import eat, segfault
from tests.support.gil import hold_the_gil
from tests.support.jobs import note, write_effect

# Tries to spare: the soak asks whether runs get lost, and a run may meet many faults.
PERSISTENT: JobOptions = {"tries": 25, "backoff": 0.5}
BATCH = 5


def _raise() -> None:
    raise ConnectionError("the first attempt fails")


def _block() -> None:
    ours, _theirs = socket.socketpair()
    ours.recv(1)


def _log() -> None:
    while True:
        logging.getLogger("test.busy").warning("an item")


def _take_all_connections() -> None:
    with ExitStack() as taken, suppress(psycopg.OperationalError):
        while True:  # by no pool, which would wait
            taken.enter_context(psycopg.connect(**current_pool().connect_arguments()[1]))


TROUBLES = {
    "raise": _raise,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: os._exit(3),
    "block": _block,
    "gil": lambda: hold_the_gil(3600),
    "log": _log,
    "connect": _take_all_connections,
    "segfault": segfault,
    "eat": lambda: eat(2000),
    "no memory": lambda: bytearray(1 << 60),
}


def effect(seconds: float, trouble: str) -> None:
    run = current_run()
    time.sleep(seconds)
    if run.attempt == 1 and trouble:
        TROUBLES[trouble]()
    with run.completing() as db:
        write_effect(db)


plain = job("soak:plain", timeout=2, **PERSISTENT)(effect)
limited = job("soak:limited", timeout=2, concurrency=3, **PERSISTENT)(effect)
newer = None if os.environ.get("SOAK_OLD_WORKER") else job("soak:newer", timeout=2, **PERSISTENT)(effect)
isolated = job("soak:isolated", timeout=2, max_memory="400MB", **PERSISTENT)(effect)
SHARED = Limit("soak", concurrency=4, rate="20/s")
hook = job("soak:hook")(lambda seconds, trouble: None)


def _under_a_policy(items: list[int], seconds: float, trouble: str) -> None:
    """An attempt that commits has had its places from `began` until then."""
    run, began = current_run(), time.time()
    time.sleep(seconds)
    if run.attempt == 1 and trouble:
        TROUBLES[trouble]()
    with run.completing() as db:
        db.execute(
            text("INSERT INTO spans VALUES (:id, :items, :began, :ended)"),
            {"id": run.id, "items": items, "began": began, "ended": time.time()},
        )


@job("soak:ordered", timeout=2, order_key="key", limits=[SHARED], **PERSISTENT)
def ordered(item: int, key: int, seconds: float, trouble: str) -> None:
    _under_a_policy([item], seconds, trouble)


@job("soak:fair", timeout=2, fair_key="key", concurrency=2, **PERSISTENT)
def fair(item: int, key: int, seconds: float, trouble: str) -> None:
    _under_a_policy([item], seconds, trouble)


@job("soak:batch", timeout=2, batch=BATCH, batch_wait=0.3, limits=[SHARED], **PERSISTENT)
def batched(items: list[tuple[int, str]]) -> None:
    _under_a_policy([item for item, _ in items], 0.02, max(trouble for _, trouble in items))


@job("soak:async", timeout=2, **PERSISTENT)
async def awaiting(seconds: float, trouble: str) -> None:
    await asyncio.sleep(3600 if trouble == "wait" and current_run().attempt == 1 else seconds)
    await asyncio.to_thread(effect, 0, "" if trouble == "wait" else trouble)


@job("soak:flow", timeout=2, **PERSISTENT)
def flow(seconds: float, trouble: str) -> int:
    """Returns the attempt whose call of its step was recorded."""
    run = current_run()
    noted: int = run.step("note", _note_attempt)
    run.commit("effect", write_effect)
    run.gather("parts", [each.part(seconds, trouble) for each in (isolated, awaiting, limited)])
    run.sleep("nap", seconds)
    if not run.wait_for("go"):
        raise Permanent("Its signal went missing.")
    return noted


def _note_attempt() -> int:
    note("steps", f"{current_run().id} {current_run().attempt}")
    return current_run().attempt
