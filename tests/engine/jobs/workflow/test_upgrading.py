"""Workflows that 0.2.0 left waiting."""

import importlib
import sys
from pathlib import Path

import pytest

from shared.migrations import migrate
from taskflow import result_of, send_signal
from tests.support.jobs import notes
from tests.support.release import on_second_release

THEIR_FLOWS = """
import asyncio
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

from taskflow import PartsFailed, current_run, job
from tests.support.jobs import note

@dataclass
class Order:
    due: date

class Declined(OSError):
    def __init__(self, code):
        super().__init__(f"declined with {code}")
        self.code = code

def load() -> Order:
    note("calls", "load")
    return Order(date(2027, 1, 2))

def charge():
    note("calls", "charge")
    raise Declined(51)

def letters() -> set[str]:
    return set("abcdefgh")

def handle(letter):
    note("letters", letter)

async def after(seconds):
    await asyncio.sleep(seconds)
    note("calls", seconds)
    return seconds

@job("share", tries=1)
def share(among: int) -> int:
    return 6 // among

@job("plain", tries=1)
def plain():
    run = current_run()
    seen = [run.step("load", load).due.isoformat(), run.step("untyped", lambda: "text")]
    seen.append([*map(str, run.gather("shares", [share.part(0), share.part(3)], allow_failures=True))])
    with suppress(PartsFailed):
        seen.append(run.call("share", share.part(0)))
    cursor = run.cursor("rows", 0)
    cursor.move(3)
    for _ in range(2):
        try:
            run.step("charge", charge)
        except Declined as error:
            code = error.code
    return [*seen, code, run.wait_for("early"), run.wait_for("go"), cursor.value]

@job("looping", tries=1)
def looping():
    run = current_run()
    for place, letter in enumerate(run.step("letters", letters)):
        run.step(f"letter-{place}", handle, letter)
        if place == 3:
            run.wait_for("go")

@job("racing", tries=1)
async def racing():
    run = current_run()
    steps = [run.step(f"after-{each}", after, each) for each in (0.3, 0)]
    order = [await each for each in asyncio.as_completed(steps)]
    return [order, await run.wait_for("go")]

@job("gathering", tries=1)
def gathering():
    return current_run().gather("shares", [share.using(delay=3600).part(2)])
"""
THEIR_RUNS = """
    import json
    import their_flows as flows
    from taskflow import send_signal
    from taskflow.execution.inline import run_in_caller
    from tests.support.ledger import one_attempt, work_off

    ids = {name: getattr(flows, name).dispatch() for name in ("plain", "looping", "racing")}
    send_signal(ids["plain"], "early", {"by": 3})
    run_in_caller(*ids.values())
    one_attempt(ids.setdefault("gathering", flows.gathering.dispatch()))
    print(json.dumps(ids))
"""


@pytest.mark.processes
def test_workflows_that_the_last_release_left_waiting_finish_rightly(empty_database, worker, operate, monkeypatch):
    Path("their_flows.py").write_text(THEIR_FLOWS)
    ids = on_second_release(THEIR_RUNS, PYTHONHASHSEED=1)
    called = notes("calls")
    migrate()
    monkeypatch.syspath_prepend(Path.cwd())
    sys.modules.pop("their_flows", None)
    importlib.import_module("their_flows")

    assert all(send_signal(ids[name], "go", "now") for name in ("plain", "looping", "racing"))
    operate("start_now", ids["gathering"] + 1)
    worker.work()

    assert {name: result_of(run_id, timeout=0) for name, run_id in ids.items()} == {
        "plain": [
            "2027-01-02",
            "text",
            ["ZeroDivisionError: integer division or modulo by zero", "2"],
            51,
            {"by": 3},
            "now",
            3,
        ],
        "looping": None,
        "racing": [[0, 0.3], "now"],
        "gathering": [3],
    }
    assert (notes("calls"), sorted(notes("letters"))) == (called, list("abcdefgh"))
