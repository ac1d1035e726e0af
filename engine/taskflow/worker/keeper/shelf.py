"""The runs that a process holds and has not started, in memory that it shares with its supervisor.

So they can go back to the queue even while a job has that process's GIL.
"""

import math
import mmap
import time
from collections.abc import Sequence

#: Far longer than the process itself would start one after.
FORSAKEN_SECONDS = 1
AGAIN_SECONDS = 5
_PLACES = 512


class Shelf:
    def __init__(self) -> None:
        self._ids = memoryview(mmap.mmap(-1, 8 * _PLACES)).cast("q")
        self._filled_at = memoryview(mmap.mmap(-1, 8)).cast("d")
        self._next = 0
        self._given_at = -math.inf

    def put(self, ids: Sequence[int]) -> list[int]:
        """Returns the place of each."""
        places = []
        if ids:
            self._filled_at[0] = time.monotonic()
        for run_id in ids:
            self._next = (self._next + 1) % _PLACES
            self._ids[self._next] = run_id
            places.append(self._next)
        return places

    def clear(self, place: int) -> None:
        self._ids[place] = 0

    def forsaken(self) -> list[int]:
        """For the supervisor. It gives them again after a while, in case they could not be handed back."""
        now = time.monotonic()
        just_given = self._filled_at[0] < self._given_at and now - self._given_at < AGAIN_SECONDS
        if just_given or not (ids := list(filter(None, self._ids))):
            return []
        if now - self._filled_at[0] < FORSAKEN_SECONDS:  # read last, since it is written first
            return []
        self._given_at = now
        return ids
