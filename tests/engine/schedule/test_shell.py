"""Shell commands that leave children behind, and workers that do."""

import os
import signal
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import pytest

from taskflow.schedule.shell import CommandFailed, run_shell
from tests.support.waiting import is_gone, wait_for


def pid_in(name):
    return int(wait_for(lambda: Path(name).exists() and Path(name).read_text().strip()))


@pytest.fixture(autouse=True)
def child_ended(installation):
    yield
    with suppress(ProcessLookupError):
        os.kill(pid_in("child"), signal.SIGKILL)


@pytest.mark.processes
def test_command_ends_with_its_shell_and_loses_none_of_its_output(capsys):
    with pytest.raises(CommandFailed, match="code 3"):
        run_shell("sleep 60 & echo $! > child; seq 100000; exit 3", {})
    assert not is_gone(pid_in("child"))
    assert capsys.readouterr().out.split() == [str(number) for number in range(1, 100001)]


@pytest.mark.processes
def test_child_that_never_stops_printing_neither_holds_the_run_nor_dies_of_it(capsys):
    child = "until [ -e go ]; do echo more; done; seq 100000 && touch survived"
    run_shell(f"({child}) & echo $! > child; echo mine", {})
    assert "mine\n" in capsys.readouterr().out
    Path("go").touch()
    wait_for(Path("survived").exists)


def test_command_dies_with_its_worker_although_another_job_has_forked(site):
    program = """
        import os, threading, time
        from taskflow.schedule.shell import run_shell

        threading.Thread(target=run_shell, args=("echo $$ > child; exec sleep 600", {})).start()
        while not os.path.exists("child"):
            time.sleep(0.01)
        if os.fork() == 0:
            run_shell("echo $PPID > forked", {})
        time.sleep(600)
    """
    worker = site.start(sys.executable, "-c", textwrap.dedent(program))
    pid_in("forked")
    worker.kill()
    wait_for(lambda: is_gone(pid_in("child")))
