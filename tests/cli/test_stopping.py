"""Ctrl-C leaves no process behind."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from cli import supervisor as cli_supervisor
from cli.supervisor import Supervisor
from cli.web_worker import WebWorker
from tests.support.waiting import children_with, is_gone, wait_for


def test_web_worker_quits_although_the_signal_comes_as_it_hands_a_connection_to_a_thread():
    worker = WebWorker.__new__(WebWorker)
    worker.tpool, worker.cfg = ThreadPoolExecutor(), SimpleNamespace(worker_int=lambda _: None)
    with ThreadPoolExecutor() as handler, worker.tpool._shutdown_lock:
        assert type(handler.submit(worker.handle_quit, signal.SIGINT, None).exception(30)) is SystemExit


@pytest.mark.processes
def test_dev_kills_a_process_that_does_not_stop_with_all_that_it_has_started(monkeypatch):
    monkeypatch.setattr(cli_supervisor, "STOP_SECONDS", 0)
    supervisor, stuck = Supervisor(), subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 99 & wait"])
    supervisor._children["API"] = stuck
    [its_child] = wait_for(lambda: children_with("99", stuck.pid))
    supervisor.__exit__()
    assert stuck.returncode == -signal.SIGKILL
    wait_for(lambda: is_gone(its_child.pid), seconds=30)
