"""The code changes while a run is suspended."""

import importlib
import re
import sys
from itertools import count
from pathlib import Path

import pytest

from taskflow import broker, send_signal
from taskflow.hosting import settings
from taskflow.hosting.keys import generate_key
from taskflow.monitoring.findings import other_findings
from tests.support.ledger import run
from tests.support.site import configure

RELEASED = [
    'run.step("reserve", reserve, 1)',
    'run.step("charge", charge, 1)',
    'run.wait_for("go")',
    'run.step("ship", ship)',
]
SOURCE = """
from taskflow import current_run, job

def effect(name):
    def function(*arguments):
        called.append(name)
    function.__qualname__ = name
    return function

reserve, charge, pay, ship, audit = map(effect, ["reserve", "charge", "pay", "ship", "audit"])

@job("flow", tries=1)
def flow():
    run = current_run()
"""
releases = count()


@pytest.fixture
def called():
    return []


@pytest.fixture
def deploy(worker, called, monkeypatch):
    def deploy(lines, rest=""):
        folder = Path(f"release-{next(releases)}").absolute()
        folder.mkdir()
        (folder / "deployed_flow.py").write_text(SOURCE + "".join(f"    {line}\n" for line in lines) + rest)
        monkeypatch.syspath_prepend(folder)
        sys.modules.pop("deployed_flow", None)
        for name in ("flow", "part"):
            broker.actors.pop(name, None)
        module = importlib.import_module("deployed_flow")
        module.called = called
        worker.restart()
        return module.flow

    return deploy


@pytest.fixture
def suspended(deploy, worker, called):
    run_id = deploy(RELEASED).dispatch()
    worker.work()
    send_signal(run_id, "go")
    called.clear()
    return run_id


def changed(place, *lines):
    return [*RELEASED[:place], *lines, *RELEASED[place + 1 :]]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (['run.step("audit", audit)', *RELEASED], ["audit", "ship"]),
        (changed(1, 'run.step("more", charge, 2)', RELEASED[1]), ["charge", "ship"]),
        (
            ['run.renamed("charge", "charge")', *changed(1, 'run.step("a", audit)', 'run.step(str("charge"), pay)')],
            ["audit", "ship"],
        ),
        (changed(0), ["ship"]),
        (changed(1), ["ship"]),
        (changed(2), ["ship"]),
        ([RELEASED[1], RELEASED[0], *RELEASED[2:]], ["ship"]),
        (changed(1, 'run.step("charge", pay, 2)'), ["ship"]),
    ],
    ids=[
        "added first",
        "added between",
        "added before a variable",
        "first removed",
        "last removed",
        "wait removed",
        "reordered",
        "body changed",
    ],
)
def test_run_resumes_on_code_that_adds_or_removes_a_step(suspended, deploy, worker, called, lines, expected):
    deploy(lines)
    worker.work()
    assert (run(suspended).state, called) == ("done", expected)


@pytest.mark.parametrize(
    "line",
    [
        'run.step("pay", charge, 1)',
        'run.step("pay", pay, 2)',
        'run.commit("pay", lambda db: pay())',
        'run.step("pay", charge, 1) if run else run.step("charge", charge, 1)',
        'run.step("PAY".lower(), lambda: charge(1))',
    ],
)
def test_rename_repeats_no_effect_and_an_alert_says_why_until_the_code_settles_it(
    suspended, deploy, worker, called, line
):
    deploy(changed(1, line))
    worker.work()

    assert (run(suspended).state, called) == ("suspended", [])
    [finding] = [each for each in other_findings() if each.key == "renamed"]
    assert "'pay' may be the recorded step 'charge'" in finding.cause

    deploy(['run.renamed("charge", "pay")', *changed(1, line)])
    worker.work()
    assert (run(suspended).state, called) == ("done", ["ship"])
    assert "renamed" not in [each.key for each in other_findings()]


@pytest.mark.parametrize(
    ("settle", "expected"),
    [
        (lambda operate, run_id, deploy, lines: operate("rename_step", run_id, "charge", "pay"), ["ship"]),
        (lambda operate, run_id, deploy, lines: operate("forget_step", run_id, "charge"), ["pay", "ship"]),
        (lambda operate, run_id, deploy, lines: deploy(['run.removed("charge")', *lines]), ["pay", "ship"]),
        (lambda operate, run_id, deploy, lines: deploy(RELEASED), ["ship"]),
    ],
    ids=["renamed", "forgotten", "removed", "rolled back"],
)
def test_other_ways_to_settle_a_rename(suspended, deploy, worker, called, operate, settle, expected):
    deploy(lines := changed(1, 'run.step("pay", pay)'))
    worker.work()
    settle(operate, suspended, deploy, lines)
    worker.work()
    assert (run(suspended).state, called) == ("done", expected)


def test_loop_over_a_list_that_shrinks_is_no_rename(deploy, worker, called):
    loop = [
        "for row in range(len(called), 3):",
        '    run.step(f"row-{row}", charge, row)',
        '    run.sleep(f"nap-{row}", 600)',
    ]
    run_id = deploy(loop).dispatch()
    for _ in range(4):
        worker.work()
        worker.end_the_wait(run_id)
    assert (run(run_id).state, called) == ("done", ["charge"] * 3)


def test_rename_is_noticed_beside_a_step_that_was_recorded_later_than_it_was_reached(deploy, worker, called):
    lines = ['rows = run.cursor("rows", 0)', RELEASED[1], "rows.move(1)", RELEASED[2]]
    run_id = deploy(lines).dispatch()
    worker.work()
    deploy([lines[0], 'run.step("pay", pay)', *lines[2:]])
    send_signal(run_id, "go")
    worker.work()
    assert (run(run_id).cause, called) == ("renamed", ["charge"])


def test_renamed_wait_is_woken_by_its_new_name(deploy, worker):
    run_id = deploy([RELEASED[2]]).dispatch()
    worker.work()
    deploy(['run.renamed("go", "start")', 'run.wait_for("start")'])
    send_signal(run_id, "start")
    worker.work()
    assert run(run_id).state == "done"


def test_step_that_is_renamed_and_moved_is_not_repeated(suspended, deploy, worker, called):
    deploy([RELEASED[0], RELEASED[2], 'run.step("pay", charge, 1)'])
    worker.work()
    assert (run(suspended).cause, called) == ("renamed", [])


def test_same_call_in_each_round_of_a_cursors_loop_is_no_rename(deploy, worker, called):
    loop = [
        'cursor = run.cursor("rounds", 0)',
        "for n in range(cursor.value, 3):",
        '    run.step(f"poll-{n}", audit)',
        '    run.sleep(f"nap-{n}", 600)',
        "    cursor.move(n + 1)",
    ]
    run_id = deploy(loop).dispatch()
    for _ in range(4):
        worker.work()
        worker.end_the_wait(run_id)
    assert (run(run_id).state, called) == ("done", ["audit"] * 3)


@pytest.mark.parametrize(
    "settle",
    [
        lambda operate, run_id, deploy, lines: operate("rename_step", run_id, "charge", "charge"),
        lambda operate, run_id, deploy, lines: deploy(['run.renamed("charge", "charge")', *lines]),
    ],
)
def test_changed_argument_holds_the_run_until_it_is_accepted(suspended, deploy, worker, called, operate, settle):
    deploy(lines := changed(1, 'run.step("charge", charge, 2)'))
    worker.work()
    assert (run(suspended).cause, called) == ("held", [])
    settle(operate, suspended, deploy, lines)
    worker.work()
    assert (run(suspended).state, called) == ("done", ["ship"])


RECEIPTS = """
from dataclasses import dataclass

@dataclass
class Receipt:
    number: int
    {field}

def receipt(){annotation}:
    called.append("charge")
    return Receipt(1)

part = job("part")(receipt)
"""
CATCHING = ["try:", "    {}", '    run.wait_for("go")', "except Exception:", '    run.step("fallback", pay)']


@pytest.mark.parametrize("annotation", [" -> Receipt", ""])
@pytest.mark.parametrize("line", ['run.step("a", receipt)', 'run.gather("a", [part.part()], allow_failures=True)'])
def test_record_that_no_longer_fits_holds_the_run_and_doctor_says_so_first(
    deploy, worker, called, taskflow, line, annotation
):
    def release(field):
        return deploy([each.format(line) for each in CATCHING], RECEIPTS.format(field=field, annotation=annotation))

    run_id = release("").dispatch()
    worker.work()
    assert "would be held" not in taskflow("doctor", code=1)
    release("currency: str")
    assert re.search(f"1 would be held or not undone, such as run {run_id}: .*currency", taskflow("doctor", code=1))
    send_signal(run_id, "go")
    worker.work()
    [finding] = [each for each in other_findings() if each.key == "held"]
    assert (run(run_id).state, "'a' cannot be read" in finding.cause, called) == ("suspended", True, ["charge"])

    release("currency: str = 'EUR'")
    worker.work()
    assert (run(run_id).state, called) == ("done", ["charge"])


def test_run_whose_key_is_gone_is_held_until_it_is_back(suspended, worker, called):
    old = settings().app_key
    for keys, state in (({"APP_KEY": generate_key()}, "suspended"), ({"APP_PREVIOUS_KEYS": old}, "done")):
        configure(**keys)
        worker.restart()
        worker.work()
        assert run(suspended).state == state
    assert called == ["ship"]


@pytest.mark.parametrize("name", ['f"batch-{n}"', "str(n)"])
def test_steps_that_a_cursor_has_passed_are_no_rename_on_the_next_try(deploy, worker, called, operate, name):
    loop = [
        'cursor = run.cursor("rounds", 0)',
        "for n in range(cursor.value, 3):",
        "    assert (n, run.attempt) != (2, 1)",
        f"    run.step({name}, audit)",
        "    cursor.move(n + 1)",
    ]
    run_id = deploy(loop).dispatch()
    worker.work()
    operate("retry", run_id)
    worker.work()
    assert (run(run_id).state, called) == ("done", ["audit"] * 3)


def test_worker_does_not_wake_a_run_that_it_has_held_itself(suspended, deploy, worker):
    deploy(changed(1, 'run.step("pay", charge, 1)'))
    assert (worker.work(), run(suspended).cause) == ([suspended], "renamed")
