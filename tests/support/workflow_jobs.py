"""Workflows for real workers."""

import os
from contextlib import suppress

from taskflow import current_run, job
from tests.support.jobs import hold, note, notes, write_effect


@job("flow:meet", timeout=60)
def meet(side: str) -> int:
    """Opening a named pipe waits for its other end, so both sides return at the same moment."""
    path = f"{current_run().parent_id}.fifo"
    with suppress(FileExistsError):
        os.mkfifo(path)
    os.close(os.open(path, os.O_RDONLY if side == "left" else os.O_WRONLY))
    return os.getpid()


@job("flow:pair", tries=1)
def pair() -> list[int]:
    return current_run().gather("pair", [meet.using(queue=side).part(side) for side in ("left", "right")])


@job("flow:square")
def square(number: int) -> int:
    return number * number


def stop_at(point):
    """The first attempt to get to the chosen point stays there until it is released."""
    run = current_run()
    if os.environ.get("STOP_AT") == point and not notes("stopped"):
        note("stopped", run.attempt)
        hold("stopped")


def call_out():
    note("calls", current_run().attempt)


def write(db):
    write_effect(db)
    stop_at("inside the commit")


@job("flow:whole", tries=2, backoff=0)
def whole() -> int:
    run = current_run()
    run.step("call", call_out)
    stop_at("after the step")
    run.commit("write", write)
    stop_at("after the commit")
    try:
        squares = run.gather("squares", map(square.part, range(5)))
    finally:
        stop_at("after the fan-out")
    stop_at("after the gather")
    return sum(squares)


@job("flow:catching", tries=1)
def catching(number: int) -> str:
    run = current_run()
    try:
        run.commit("write", write_effect)
        run.call("square", square.part(number))
        run.sleep("nap", 0.2)
    except Exception:
        return "declined"
    return "paid"
