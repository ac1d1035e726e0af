"""Whether a worker's children may share one loading of the app."""

import sys

import pytest

APP = """
import logging, os, socket, threading, time
from taskflow.worker.runners.forking import Forker

def start():
    threading.Thread(target=time.sleep, args=(60,), daemon=True).start()

def mode_after(load):
    ours, theirs = socket.socketpair()
    forker = Forker(os.getpid(), ours)
    kept = load()
    forker.prepare(at_once=True)
    print(theirs.recv(1).decode(), end="")

mode_after(lambda: socket.socket(type=socket.SOCK_DGRAM))
mode_after(lambda: socket.create_server(("127.0.0.1", 0)))
mode_after(lambda: open(os.__file__))
mode_after(lambda: logging.FileHandler("app.log"))
mode_after(lambda: (start(), os.register_at_fork(after_in_child=start)))
mode_after(start)
"""


@pytest.mark.processes
def test_app_is_loaded_for_each_child_only_if_a_fork_would_share_a_descriptor_or_lose_a_thread(site):
    result = site.run(sys.executable, "-c", f"import workers.host\n{APP}")
    assert result.stdout == "PEEPPE", result.stderr
