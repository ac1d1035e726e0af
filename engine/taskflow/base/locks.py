"""A lock for a few lines that busy threads pass all the time."""

import threading
import time

RETRY_SECONDS = 0.0005


class BriefLock:
    """It is only ever taken by the thread that has the GIL.

    A thread that waits for an ordinary lock gets that first, and holds it while it waits for the GIL. The running
    thread then has to wait in turn, and from there on they all change places at every pass.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        while not self._lock.acquire(False):
            time.sleep(RETRY_SECONDS)

    def __exit__(self, *_: object) -> None:
        self._lock.release()
