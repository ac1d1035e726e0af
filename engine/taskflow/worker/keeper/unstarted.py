"""The prefetched runs that a process has not started, in memory that it shares with its supervisor.

So they can go back to the queue even while a job has that process's GIL.
"""

import math
import mmap
import time
from collections.abc import Callable, Iterable

#: Well past the start window, in which the process itself could still start one.
STALE_SECONDS = 1
AGAIN_SECONDS = 5
#: Over twice as many as a process prefetches.
_PLACES = 2048


class Unstarted:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._ids, self._tokens = (memoryview(mmap.mmap(-1, 8 * _PLACES)).cast("q") for _ in range(2))
        self._filled_at = memoryview(mmap.mmap(-1, 8)).cast("d")
        self._clock = clock
        self._next = 0
        self._given_at = -math.inf

    def put(self, claims: Iterable[tuple[int, int]]) -> list[int]:
        """Takes ids with their tokens, and returns the place of each."""
        places, now = [], self._clock()
        for run_id, token in claims:
            self._filled_at[0], self._next = now, (self._next + 1) % _PLACES
            self._tokens[self._next], self._ids[self._next] = token, run_id
            places.append(self._next)
        return places

    def clear(self, place: int) -> None:
        self._ids[place] = 0

    def stale(self) -> list[tuple[int, int]]:
        """For the supervisor. It gives them again after a while, in case they could not be released."""
        now = self._clock()
        just_given = self._filled_at[0] < self._given_at and now - self._given_at < AGAIN_SECONDS
        if just_given or not (claims := [each for each in zip(self._ids, self._tokens, strict=True) if each[0]]):
            return []
        if now - self._filled_at[0] < STALE_SECONDS:  # read last, since it is written first
            return []
        self._given_at = now
        return claims
