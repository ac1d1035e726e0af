"""Releasing the locks that an interruption left behind.

An exception that is thrown into a thread can land between taking a lock and the `try` that would release it.
`logging` and connection pools take theirs that way, and every other thread would then wait for ever.
"""

import gc
import logging
import threading
from collections.abc import Iterable
from typing import Any

from taskflow.base.greenlets import drop_greenlets

_RLOCK = type(threading.RLock())


def recover_thread() -> None:
    """For a worker's thread, which has nothing below it on its stack that could hold a lock on purpose."""
    drop_greenlets()
    _release(_all_objects())


def release_logging_locks() -> None:
    """For a thread whose callers may hold locks of their own."""
    handlers = [each for each in _all_objects() if issubclass(type(each), logging.Handler)]
    _release([*vars(logging).values(), *(getattr(each, "lock", None) for each in handlers)])


def _all_objects() -> list[Any]:
    gc.unfreeze()  # or those that the process had once it was loaded would be left out
    return gc.get_objects()


def _release(objects: Iterable[Any]) -> None:
    for each in objects:
        # Only a reentrant lock knows its owner.
        while type(each) is _RLOCK and each._is_owned():  # type: ignore[attr-defined]
            each.release()
