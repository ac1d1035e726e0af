"""Threads for what an event loop must not wait for."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Work = tuple[asyncio.Future[Any], Callable[[], object]]


class Threads:
    """The one that was busy last goes first. `ThreadPoolExecutor` wakes the coldest, which is a third slower."""

    def __init__(self, name: str, most: int) -> None:
        self._name, self._left = name, most
        self._lock = threading.Lock()
        self._idle: list[SimpleQueue[_Work]] = []
        self._waiting: deque[_Work] = deque()

    def submit(self, function: Callable[[], T]) -> asyncio.Future[T]:
        """If the future is cancelled before a thread is free, the function is not called."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        with self._lock:
            if not self._idle and self._left:
                inbox = SimpleQueue[_Work]()
                threading.Thread(target=self._serve, args=(inbox,), name=f"for {self._name}", daemon=True).start()
                self._idle.append(inbox)
                self._left -= 1
            (self._idle.pop().put if self._idle else self._waiting.append)((future, function))
        return future

    def _serve(self, inbox: SimpleQueue[_Work]) -> None:
        while True:
            self._call(inbox, *inbox.get())

    def _call(self, inbox: SimpleQueue[_Work], future: asyncio.Future[Any], function: Callable[[], object]) -> None:
        ending: tuple[object, BaseException | None]
        try:
            ending = None if future.cancelled() else function(), None
        except BaseException as error:
            ending = None, error
        with self._lock:  # first, so that the caller's next call finds this thread idle
            inbox.put(self._waiting.popleft()) if self._waiting else self._idle.append(inbox)
        with suppress(RuntimeError):  # its loop has closed
            future.get_loop().call_soon_threadsafe(_settle, future, *ending)
        del ending  # or an error's traceback would keep it, by way of this frame


def _settle(future: asyncio.Future[Any], value: object, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(value)
    else:  # a future takes no StopIteration
        future.set_exception(RuntimeError(repr(error)) if isinstance(error, StopIteration) else error)
