"""Jobs for real workers. They leave notes in files, and wait for files, in the working folder."""

import json
import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import psycopg
from sqlalchemy import text

from taskflow import current_run, job
from taskflow.database import reading, transaction
from taskflow.database.pools import current_pool
from tests.support.gil import hold_the_gil


def note(name, line):
    with Path(f"{name}.notes").open("a") as file:
        file.write(f"{line}\n")


def notes(name):
    path = Path(f"{name}.notes")
    return path.read_text().splitlines() if path.exists() else []


def release(name):
    Path(f"{name}.released").touch()


def hold(name):
    while not Path(f"{name}.released").exists():
        time.sleep(0.02)


def create_effects():
    with transaction() as db:
        db.execute(text("CREATE TABLE effects (run_id BIGINT, attempt INTEGER)"))


def write_effect(db):
    run = current_run()
    db.execute(text("INSERT INTO effects VALUES (:id, :attempt)"), {"id": run.id, "attempt": run.attempt})


def effects():
    with reading() as db:
        return [tuple(row) for row in db.execute(text("SELECT run_id, attempt FROM effects ORDER BY run_id"))]


@job("test:brief")
def brief() -> None:
    note("brief", time.monotonic())
    time.sleep(0.02)


@job("test:note")
def quick(name: str = "quick") -> None:
    note(name, current_run().id)


@job("test:mostly-short", backoff=0)
def mostly_short(unless: str = "") -> None:
    if unless == "killing":
        os.kill(os.getpid(), signal.SIGKILL)
    if unless == "gil":
        gil(600)
    if unless:
        note(unless, os.getpid())
        hold(unless)


@job("test:hold")
def held(name: str = "held") -> None:
    print(f"holding in attempt {current_run().attempt}")
    current_run().progress(1, of=2)
    note(name, os.getpid())
    try:
        hold(name)
    finally:
        note(f"{name}-left", os.getpid())


@job("test:effect")
def effect(name: str, inside: bool = False) -> None:
    """Wait before its transaction, or inside it while holding a lock that the next attempt needs."""
    run = current_run()
    if not inside:
        note(name, os.getpid())
        hold(f"{name}-{run.attempt}")
    with run.completing() as db:
        if inside:
            db.execute(text("LOCK TABLE effects"))
            note(name, os.getpid())
            hold(f"{name}-{run.attempt}")
        write_effect(db)


@job("test:flaky", backoff=3)
def flaky() -> None:
    if current_run().attempt == 1:
        raise ConnectionError("only the first time")


@job("test:fail", tries=1)
def fail(message: str = "boom") -> None:
    print(f"about to fail with {message}")
    raise ValueError(message)


@job("test:poison")
def poison() -> None:
    time.sleep(0.3)
    os.kill(os.getpid(), signal.SIGKILL)


@poison.on_failure
def mourn(error: Exception) -> None:
    note("mourned", error)


@job("test:neighbour", tries=2)
def neighbour() -> None:
    time.sleep(1.5)


@job("test:blocked", tries=1, timeout=1)
def blocked() -> None:
    ours, _theirs = socket.socketpair()
    ours.recv(1)


@job("test:spin", tries=2, backoff=0, timeout=0.5)
def spin() -> None:
    while True:
        try:
            time.sleep(0.01)
        except Exception:
            continue


@job("test:exit")
def exiting() -> None:
    time.sleep(0.3)
    os._exit(3)


@job("test:once", tries=1)
def once() -> None:
    note("once", current_run().id)
    time.sleep(0.5)


@job("test:log", tries=1)
def logging_loop(name: str) -> None:
    """Nearly all of its time is spent inside `logging`, and in a handler of the user's own."""
    log = logging.getLogger("test.busy")
    note(name, current_run().id)
    while not Path(f"{name}.released").exists():
        log.warning("an item")


class Unlucky(logging.Handler):
    """Widens the moment between taking its lock and the `try` that would release it."""

    def acquire(self):
        super().acquire()
        time.sleep(0.001)

    def handle(self, record):
        self.acquire()
        try:
            return True
        finally:
            self.release()


logging.getLogger("test.busy").addHandler(Unlucky())


@job("test:wedge", tries=1)
def wedge_the_log() -> None:
    """A thread of its own keeps the lock of the process's log for good."""
    threading.Thread(target=logging.getLogger().handlers[0].acquire).start()


@job("test:gil", tries=1)
def gil(seconds: int) -> None:
    hold_the_gil(seconds, first=lambda: note("gil", os.getpid()))


@job("test:parse", tries=1)
def parse() -> None:
    document = json.dumps([{"id": number, "name": "x" * 30} for number in range(90_000)])
    note("parse", os.getpid())
    while not Path("parse.released").exists():
        json.loads(document)


@job("test:greedy", tries=1)
def greedy() -> None:
    """Takes each connection that comes free, by no pool, which would wait."""
    with ExitStack() as taken:
        while not Path("greedy.released").exists():
            try:
                taken.enter_context(psycopg.connect(**current_pool().connect_arguments()[1]))
            except psycopg.OperationalError:
                note("greedy", "full")
                time.sleep(0.02)


@job("test:sleeper", concurrency=1, tries=2, backoff=0, timeout=0.3)
def sleeper() -> None:
    note("sleeper", "in")
    try:
        time.sleep(1.5)
    finally:
        note("sleeper", "out")


@job("test:program", tries=1, timeout=1)
def program(name: str = "program") -> None:
    subprocess.run(["sh", "-c", f"echo $$ >> {name}.notes; exec sleep 600"], check=False)


def square(number):
    print("squaring", number)
    return number * number


@job("test:pool", tries=1, timeout=50)
def pool() -> None:
    for _ in range(10):
        with multiprocessing.get_context("fork").Pool(2) as children:
            assert children.map(square, [3]) == [9]
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    child.start()
    child.terminate()
    child.join()
    assert child.exitcode == -signal.SIGTERM
    assert subprocess.run(["sh", "-c", "kill -INT $$; sleep 9"], check=False).returncode == -signal.SIGINT


@job("test:heavy", tries=1)
def heavy() -> None:
    ballast = b"x" * 20_000_000
    raise RuntimeError(len(ballast))


@job("test:chatter")
def chatter(word: str) -> None:
    for _ in range(200):
        print(word)
        time.sleep(0.001)


@job("test:limited", concurrency=2, concurrency_key="user")
def limited(user: str) -> None:
    note(user, "in")
    hold(user)
    time.sleep(0.05)
    note(user, "out")


@job("test:rated", rate="3/s")
def rated() -> None:
    pass


@job("test:slow-export", queue="exports")
def slow_export() -> None:
    note("export", current_run().id)
    hold("export")
