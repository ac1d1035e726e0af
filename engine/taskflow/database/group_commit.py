"""One statement and one commit for the threads that write at the same moment."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from taskflow.database.autocommit import DEADLINE_SECONDS
from taskflow.database.errors import affects_every_row

T = TypeVar("T")
R = TypeVar("R")
#: The first thread stops waiting for those that it expects when none has come for this long.
QUIET_SECONDS = 0.001
#: The others stop waiting for the first after this long.
PATIENCE_SECONDS = 0.01


class _Write(Generic[T, R]):
    def __init__(self, item: T) -> None:
        self.item = item
        self.result: R | None = None
        self.taken = self.over = False
        self.wake_ups: SimpleQueue[None] = SimpleQueue()

    def wait(self, seconds: float) -> None:
        with suppress(Empty):
            self.wake_ups.get(timeout=seconds)


class GroupCommit(Generic[T, R]):
    """It holds no lock, so a thread that is interrupted at any point stops no other."""

    def __init__(self, write_all: Callable[[list[T]], Sequence[R | None]]) -> None:
        """`write_all` must wait for no row, and gives None for an item that it has left out."""
        self._write_all = write_all
        self._waiting: deque[_Write[T, R]] = deque()
        #: As many as have just written, so a thread that is alone waits for none.
        self._expected = 0
        os.register_at_fork(after_in_child=self._waiting.clear)

    def write(self, item: T) -> R | None:
        """None means that it may not have been written, so that the caller must do that by itself."""
        mine: _Write[T, R] = _Write(item)
        is_first = not self._waiting
        self._waiting.append(mine)
        if is_first:
            self._wait_while_others_come(mine)
        elif len(self._waiting) < self._expected:
            mine.wait(PATIENCE_SECONDS)
        if not mine.taken:
            self._write_for_everyone()
        if mine.taken and not mine.over:  # an interrupted thread may have dropped it
            mine.wait(DEADLINE_SECONDS)
        return mine.result

    def _wait_while_others_come(self, mine: _Write[T, R]) -> None:
        seen = 0
        while not mine.taken and seen < len(self._waiting) < self._expected:
            seen = len(self._waiting)
            mine.wait(QUIET_SECONDS)

    def _write_for_everyone(self) -> None:
        taken: list[_Write[T, R]] = []
        try:
            while self._waiting:
                try:
                    taken.append(self._waiting.popleft())
                except IndexError:  # another thread has taken the last
                    break
                taken[-1].taken = True
            self._expected = len(taken) + 1
            for each, result in zip(taken, self._write_all([each.item for each in taken]), strict=True):
                each.result = result
            self._release(taken)
        except BaseException as error:
            self._release(taken)  # not in a `finally`, where an interruption could cut it short
            if not isinstance(error, Exception) or affects_every_row(error):
                raise

    def _release(self, taken: list[_Write[T, R]]) -> None:
        self._expected = len(taken) + len(self._waiting)
        for each in taken:
            each.over = True
            each.wake_ups.put(None)
