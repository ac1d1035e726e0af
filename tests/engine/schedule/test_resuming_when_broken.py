"""Lifting a pause or maintenance mode in a process that could not load the jobs."""

from pathlib import Path

import pytest

from taskflow import broker, job
from taskflow.schedule import operations, schedule
from tests.support.ledger import all_runs


@pytest.fixture
def broken(database, no_entries, clockwork, monkeypatch):
    """Call it to run something as that process would. The beat has planned until 00:30."""
    work = job("work")(lambda: None)
    schedule.job("work").hourly().name("coded")
    operations.add("added", work, "@hourly")
    clockwork.tick("00:30")

    def call(operation, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(broker, "actors", {})
            patch.setattr(schedule, "_entries", None)
            return operation(*arguments)

    return call


def fates():
    return {each.schedule: each.reason if each.state == "skipped" else each.state for each in all_runs()}


@pytest.mark.parametrize(("name", "other"), [("coded", "added"), ("added", "coded")])
def test_entry_is_paused_and_resumed_and_no_other_loses_a_slot(broken, clockwork, name, other):
    assert broken(operations.pause, name)
    clockwork.set("01:10")
    assert broken(operations.resume, name.upper())
    assert not broken(operations.resume, name)
    clockwork.tick("01:11")
    assert fates() == {name: "The entry was paused.", other: "queued"}


@pytest.mark.parametrize(("stop", "lift"), [(operations.down, operations.up), (operations.pause, operations.resume)])
def test_whole_switch_is_lifted(broken, clockwork, stop, lift):
    stop()
    clockwork.set("01:10")
    assert broken(lift)
    assert not lift()
    clockwork.tick("01:11")
    assert fates()["coded"] == "queued"
    assert "cannot be queued" not in fates()["added"]


def test_commands_pause_and_continue_despite_a_bad_import(site):
    Path("mine.py").write_text("import missing")
    for command, answer in [("schedule:pause", "is paused"), ("schedule:continue", "continues")]:
        result = site.run("taskflow", command, TASKFLOW_MODULES="mine")
        assert (result.returncode, result.stdout.split(".")[0]) == (0, f"The schedule {answer}"), result.stderr
