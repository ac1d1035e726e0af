"""Ordinary Python, as jobs for real processes."""

import asyncio
import contextlib
import functools
import io
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor

import dramatiq
from sqlalchemy import event

from taskflow import broker, current_run, job
from taskflow.database import reading
from tests.support.jobs import note, square


def traced(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@job("plain:async", tries=1)
@traced
async def fetch(word: str = "fetched") -> None:
    await asyncio.sleep(0.01)
    note("loops", f"{os.getpid()} {id(asyncio.get_running_loop())}")
    print(word, current_run().attempt)
    if word == "boom":
        raise ValueError(word)


@fetch.on_failure
async def tell(error: Exception, word: str) -> None:
    await asyncio.sleep(0)
    note("told", f"{word}: {error}")


@job("plain:endless", tries=1, timeout=1)
async def endless() -> None:
    note("endless", "in")
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        await asyncio.sleep(0.05)
        note("endless", "cancelled")
        raise


@job("plain:children", tries=1, timeout=50)
def children() -> None:
    print("first")
    subprocess.run(["echo", "from a program"], stdout=sys.stdout, check=True)
    subprocess.run(["sh", "-c", "echo complaint >&2"], stderr=sys.stderr, check=True)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(square, [3]) == [9]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(abs, -4).result() == 4
    with sys.stdout as stream:
        stream.buffer.write("bytes é\n".encode())
    sys.stdout.close()
    logging.warning("low stock", extra={"tenant": 1})
    print("last")


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@job("plain:forks", tries=1, timeout=20)
def forks() -> None:
    for ending in ("exit", "raise", "return"):
        if child := os.fork():
            print(ending, status_of(child))
        elif ending == "exit":
            logging.warning("from the child")
            sys.exit(3)
        elif ending == "raise":
            raise KeyError("in the child")
        else:
            return
    with reading() as db:
        if child := os.fork():
            print("reading", status_of(child))
        else:
            event.listen(db, "before_commit", lambda _: os._exit(7))
    with current_run().completing() as db:
        if child := os.fork():
            print("completing", status_of(child))
        else:
            event.listen(db, "do_orm_execute", lambda _: os._exit(7))  # the connection is its parent's


@job("plain:async-forks", tries=1, timeout=20)
async def async_forks() -> None:
    if not (child := os.fork()):
        sys.exit(3)
    print("exit", status_of(child))
    if not (child := os.fork()):
        await asyncio.sleep(0)
        os._exit(9)
    print("await", status_of(child))


@job("plain:rewraps", tries=1)
def rewraps() -> None:
    with os.fdopen(sys.stdout.fileno(), "w") as own:
        own.write("opened\n")
    subprocess.run(["echo", "from a program"], stdout=sys.stdout, check=True)
    sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8")
    print("rewrapped")


meeting = threading.Barrier(2, timeout=20)


@job("plain:redirects", tries=1)
def redirects() -> None:
    with contextlib.redirect_stdout(io.StringIO()) as taken:
        print("mine")
        meeting.wait()
        meeting.wait()
    print(taken.getvalue().split())


@job("plain:prints", tries=1)
def prints() -> None:
    meeting.wait()
    print("theirs")
    meeting.wait()


class Own(logging.Handler):
    def emit(self, record):
        if record.msg == "low stock":
            note("own-handler", record.tenant)


class Watcher(dramatiq.Middleware):
    def before_enqueue(self, broker, message, delay):
        message.options["trace"] = "abc"
        note("seen", f"before_enqueue {message.actor_name} {message.kwargs}")

    def after_enqueue(self, broker, message, delay):
        note("seen", f"after_enqueue {message.options['run_id']}")

    def before_process_message(self, broker, message):
        note("seen", f"before_process {message.options['run_id']} {message.options['trace']}")

    def after_process_message(self, broker, message, *, result=None, exception=None):
        note("seen", f"after_process {exception!r}")


if os.environ.get("WATCHED"):
    logging.getLogger().addHandler(Own())
    broker.add_middleware(Watcher())
