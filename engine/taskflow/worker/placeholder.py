"""What the children of `dramatiq` become, but for the first, whose supervisor forks the workers of them all.

So the workers share one loading of the engine. Dramatiq would stop if the others ended, so they only wait.
"""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_WAIT = "; ".join(
    [
        "import os, sys, signal",
        "stops = signal.SIGTERM, signal.SIGHUP",
        "[signal.signal(each, lambda *_: os._exit(0)) for each in stops]",
        "signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)",
        "os.read(int(sys.argv[1]), 1)",
    ]
)
NAME = "taskflow-placeholder"


def become_a_placeholder(launchers_sentinel: int) -> NoReturn:
    """It ends when it is told to stop, or when that descriptor shows that the launcher is gone."""
    for each in Path("/dev/fd").iterdir():
        with suppress(OSError):  # the listing's own
            os.set_inheritable(int(each.name), True)  # the launcher takes the closing of one for this process's end
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _WAIT, str(launchers_sentinel), NAME])
