"""Noticing that the jobs have grown a worker's process, which only a new one mends."""

import time

import psutil

from taskflow.hosting import settings
from taskflow.jobs.attempt import Attempt
from taskflow.ledger.tables import Cause

#: Reading its size costs as much as a very short job.
LOOK_SECONDS = 0.005


class Memory:
    def __init__(self) -> None:
        #: Why the process must be replaced, once it must.
        self.complaint: str | None = None
        self._limit, self._process = settings().worker_max_memory, psutil.Process()
        #: Not before a run has ended, or a process that starts too large would be replaced for ever, and do nothing.
        self._look_at: float | None = None

    def note(self, ended: Attempt) -> None:
        """It ran in this process."""
        if ended.ran_out_of_memory or (ended.outcome and ended.outcome.cause is Cause.MEMORY):
            self.complaint = f"Run {ended.id} raised MemoryError."
        elif self._limit:
            self._look_at = self._look_at or time.monotonic()
            self.look()

    def look(self) -> None:
        if self._limit and self._look_at and time.monotonic() >= self._look_at and not self.complaint:
            self._look_at = time.monotonic() + LOOK_SECONDS
            if (size := self._process.memory_info().rss) > self._limit:
                limit = f"{settings().variable('worker_max_memory')} of {self._limit / 1e6:,.0f} MB"
                self.complaint = f"This process has grown to {size / 1e6:,.0f} MB, past its {limit}."
