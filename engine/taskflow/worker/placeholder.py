"""What the children of `dramatiq` become, but for the first, whose supervisor forks the workers of them all.

So the workers share one loading of the engine. Dramatiq would stop if the others ended, so they only wait.
"""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from taskflow.worker.signals import STOP_SIGNALS

# Dramatiq's forks, such as Prometheus's, inherit the launcher's end of the sentinel, and may outlive it.
_WAIT = """
import os, select, signal, sys
stops, (sentinel, parent) = (signal.SIGTERM, signal.SIGHUP), map(int, sys.argv[1:3])
for each in stops: signal.signal(each, lambda *_: os._exit(0))
signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)
launcher = select.poll()
launcher.register(sentinel, select.POLLIN)
while os.getppid() == parent and not launcher.poll(1000): pass
"""
NAME = "taskflow-placeholder"


def become_a_placeholder(launchers_sentinel: int, has_booted: Callable[[], None]) -> NoReturn:
    """It ends when it is told to stop, or when the launcher is gone."""
    # First, or a signal that the launcher then passes on would go to Dramatiq's handler, and be lost.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    arguments = [str(launchers_sentinel), str(os.getppid()), NAME]
    has_booted()
    for each in Path("/dev/fd").iterdir():
        with suppress(OSError):  # the listing's own
            os.set_inheritable(int(each.name), True)  # the launcher takes the closing of one for this process's end
    os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _WAIT, *arguments])
