"""The app's lifespan, in each real process that runs jobs."""

import signal
from importlib import import_module, reload
from pathlib import Path

import pytest

from taskflow import broker, result_of
from tests.support.jobs import notes, release
from tests.support.ledger import run
from tests.support.waiting import is_gone, wait_for

APP = {"TASKFLOW_APP": "tests.support.lifespan_app:host"}
A_LIFE = ["entered", "ran", "left"]


@pytest.fixture
def app():
    """Its jobs are forgotten after each test."""
    module = import_module("tests.support.lifespan_app")
    return module if "uses:loop" in broker.actors else reload(module)


def events(pid):
    return [event for of, event in map(str.split, notes("events")) if int(of) == pid]


def test_each_process_has_the_lifespan_from_before_its_first_run_until_after_its_last(site, app):
    first, apart = app.on_the_loop.dispatch(), app.in_a_child.dispatch()
    worker = site.start("taskflow", "queue:work", "--processes", 1, **APP)
    pid, child = result_of(first, timeout=60), result_of(apart, timeout=60)
    wait_for(lambda: events(child) == A_LIFE)

    Path("fail").touch()
    unstarted = app.in_a_child.dispatch()
    wait_for(lambda: "did not start" in str(run(unstarted).reason) and "lifespan could not start" in worker.log)
    assert run(unstarted).failures == 0
    Path("fail").unlink()

    Path(f"{pid}.break").touch()
    wait_for(lambda: is_gone(pid))
    assert "ended by itself: ConnectionError" in worker.log
    held = app.held.dispatch()
    wait_for(lambda: notes("held"))
    worker.send_signal(signal.SIGTERM)
    wait_for(lambda: "Stopping worker process" in worker.log)
    release("held")

    assert worker.wait(60) == 0
    assert (events(pid), events(result_of(held))) == (A_LIFE, A_LIFE)


def test_worker_that_stops_when_empty_has_it(site, app):
    run_id = app.on_the_loop.dispatch()
    assert site.run("taskflow", "queue:work", "--stop-when-empty", **APP).returncode == 0
    assert events(result_of(run_id)) == A_LIFE


def test_job_that_is_run_as_a_command_has_it(site):
    command = site.run("taskflow", "uses:loop", **APP)
    assert (command.returncode, [each.split()[1] for each in notes("events")]) == (0, A_LIFE), command.stderr


def test_lifespan_that_fails_stops_the_worker_before_any_claim(site, app):
    run_id = app.on_the_loop.dispatch()
    worker = site.run("taskflow", "queue:work", "--processes", 1, LIFESPAN="fail", **APP)

    assert (worker.returncode, run(run_id).attempt) == (2, 0)
    assert "Error: The app's lifespan could not start: ConnectionError at " in worker.stderr
    assert "hunter2" not in worker.stderr
