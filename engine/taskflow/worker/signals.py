"""A worker's signal handlers, which its jobs' children must not inherit."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_OF_A_PLAIN_SCRIPT: dict[int, Any] = dict.fromkeys(STOP_SIGNALS, signal.SIG_DFL)
_OF_A_PLAIN_SCRIPT[signal.SIGINT] = signal.default_int_handler
_forking = threading.local()
_Handler = Callable[[int, FrameType | None], None]
_ours: list[_Handler] = []


def handle_signals(on_stop: _Handler) -> None:
    if not _ours:
        os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_give_back)
    _ours[:] = on_stop, _ignore
    signal.signal(signal.SIGINT, _ignore)
    for number in STOP_SIGNALS:
        signal.signal(number, on_stop)


@contextmanager
def blocked_signals() -> Iterator[None]:
    """For a child that is to have handlers of its own before it gets any."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _OF_A_PLAIN_SCRIPT)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _ignore(_number: int, _frame: FrameType | None) -> None:
    """Dramatiq's parent turns SIGINT into SIGTERM. SIG_IGN would stay with every program that a job starts."""


def _give_back() -> None:
    for number, handler in _OF_A_PLAIN_SCRIPT.items():
        if signal.getsignal(number) in _ours:
            signal.signal(number, handler)
    _unblock()


def _block() -> None:
    """A signal that reached the child before it had its own handlers would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _OF_A_PLAIN_SCRIPT)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)
