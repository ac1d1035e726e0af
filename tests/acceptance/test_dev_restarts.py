"""`taskflow dev` follows the code."""

import signal
from pathlib import Path

import pytest

from tests.support.ledger import all_runs, output
from tests.support.waiting import children_with, free_port, is_gone, wait_for

ENTRY = """
from taskflow.schedule import schedule
from wording import WORD
schedule.call(lambda: print(WORD)).name({name!r}).every_second()
"""


def printed(name, word):
    return any(output(each.id) == f"{word}\n" for each in all_runs(schedule=name, state="done"))


@pytest.mark.slow
def test_dev_follows_new_changed_broken_and_deleted_files(site):
    Path("mine.py").write_text(ENTRY.format(name="first"))
    dev = site.start("taskflow", "dev", PORT=free_port(), TASKFLOW_MODULES="mine")

    def restarts():
        return dev.log.count("Restarting")

    wait_for(lambda: "No module named 'wording'" in dev.log)
    Path("wording.py").write_text("WORD = 'one'")
    wait_for(lambda: "Ctrl-C" in dev.log and printed("first", "one"))

    Path("wording.py").write_text("WORD = 'two'")
    wait_for(lambda: printed("first", "two") and "first done" in dev.log)

    Path("taskflow_jobs").mkdir()
    new = Path("taskflow_jobs/new.py")
    new.write_text("def broken(:")
    wait_for(lambda: "SyntaxError" in dev.log and "new.py" in dev.log)
    [beat] = children_with("schedule:work", dev.pid)
    beat.kill()
    wait_for(lambda: is_gone(beat.pid))
    assert restarts() == 1

    new.write_text(ENTRY.format(name="second"))
    wait_for(lambda: printed("second", "two"))
    new.unlink()
    wait_for(lambda: restarts() == 3)

    dev.send_signal(signal.SIGINT)
    assert dev.wait(60) == 0
    assert (dev.log.count("Error: The jobs"), "Starting it again" in dev.log) == (2, False), dev.log
