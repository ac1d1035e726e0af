"""Temporary folders on a worker's own disk, which a crash does not leave behind for good."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shared.storage import StorageError

PREFIX = "taskflow-scratch-"
#: A folder this new may not have been locked yet.
NEW_SECONDS = 60


@contextmanager
def scratch_folder() -> Iterator[str]:
    clear_abandoned_scratch()
    try:
        with tempfile.TemporaryDirectory(prefix=PREFIX) as folder, _locked(folder):
            yield folder
    except OSError as error:
        raise StorageError(
            f"The worker's disk cannot be written: {(error.strerror or 'it failed').lower()}."
        ) from error


def clear_abandoned_scratch() -> None:
    """The lock ends with its process, so a folder that can be locked has no living owner."""
    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > NEW_SECONDS:
                with _locked(str(folder)):
                    shutil.rmtree(folder)


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
