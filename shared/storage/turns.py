"""Writers of one file take turns, and none waits for ever."""

import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlalchemy import func, select

from shared.storage.base import StorageError
from taskflow.database import engine, long_transactions, on_postgresql, reading

PATIENCE_SECONDS = 600


def lock_file(descriptor: int) -> None:
    """The lock lasts until the file is closed."""

    def take() -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    _wait_until(take)


@contextmanager
def turn(name: str) -> Iterator[None]:
    """One at a time among all the installation's processes, for a file that cannot be locked itself."""
    if on_postgresql():
        with long_transactions(PATIENCE_SECONDS), reading() as db:  # it is idle while the file is written
            _wait_until(lambda: db.scalar(select(func.pg_try_advisory_xact_lock(func.hashtextextended(name, 0)))))
            yield
        return
    # SQLite's write lock would stop every other writer for as long as an upload takes.
    path = f"{engine().url.database}-turn-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        lock_file(descriptor)
        yield
    finally:
        os.close(descriptor)


def _wait_until(taken: Callable[[], object]) -> None:
    give_up = time.monotonic() + PATIENCE_SECONDS
    while not taken():
        if time.monotonic() > give_up:
            raise StorageError(f"The storage cannot be written: another writer held the file for {PATIENCE_SECONDS} s.")
        time.sleep(0.05)
