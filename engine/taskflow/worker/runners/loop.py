"""The runner for `async def` jobs, which hold no thread while they wait. It stops one by cancelling its task.

What comes before and after the task may block: middleware, an entry's conditions, the end of a workflow's pass, the
host's teardown. A few threads take turns at that, so that the loop runs nothing but the jobs' own coroutines.
"""

import time
from bisect import bisect
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import Context
from functools import partial

from taskflow.base.tasks import Task, call_on_the_loop
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.contexts import fresh_context
from taskflow.jobs.middleware import processing
from taskflow.ledger.claims import cut_short, not_started
from taskflow.worker.leaked_locks import recover_thread
from taskflow.worker.runners import BROKEN, OnFree
from taskflow.worker.runners.helpers import Helpers

#: Unless the worker has more threads than these, or fewer async runs.
HELPERS, MAX_HELPERS = 16, 256
#: It takes on as many at once as it has started in this time, which is well inside the start window.
PACE_SECONDS = 0.15
MAX_AT_ONCE = 256
#: How long a run may wait for a helper before that counts as its own time.
WAIT_SECONDS = 600


class LoopRunner:
    def __init__(self, threads: int, async_runs: int, on_room: Callable[[], None]) -> None:
        self.helpers = Helpers(*(min(async_runs, max(threads, each)) for each in (HELPERS, MAX_HELPERS)))
        self._least = self._at_once = threads
        self._on_room = on_room if async_runs > threads else lambda: None
        #: Those whose task has yet to get its first turn on the loop.
        self._starting: set[Attempt] = set()
        self._started_at: deque[float] = deque(maxlen=MAX_AT_ONCE)
        self._tasks: dict[Attempt, Task] = {}
        self._pinged_at: float | None = None

    def room(self) -> int:
        """What it can start in time, so that a slow loop leaves the rest to other workers."""
        return max(self._at_once - len(self._starting), 0)

    def start(self, attempt: Attempt, on_free: OnFree) -> None:
        self._starting.add(attempt)
        attempt.start_its_clock(after=WAIT_SECONDS)
        self.helpers.submit(partial(self._begin, attempt, on_free))

    def tend(self, patience: float) -> str | None:
        """Ten times a second. It returns what is wrong, if one run has kept others from the loop for this long."""
        self.helpers.tend()
        for attempt in self._starting.copy() - self._tasks.keys():
            if attempt.has_started:  # a plain decorator may run its coroutine on a loop of its own
                self._has_started(attempt)
        now, started_at = time.monotonic(), list(self._started_at.copy())
        self._at_once = max(len(started_at) - bisect(started_at, now - PACE_SECONDS), self._least)
        if self._tasks and self._pinged_at is None:
            self._pinged_at = now
            call_on_the_loop(partial(setattr, self, "_pinged_at", None))
        if len(self._tasks) < 2 or now - (self._pinged_at or now) < patience:
            return None
        tasks = self._tasks.copy()
        blocker = next((each for each, task in tasks.items() if task.has_the_loop()), None)
        if blocker and blocker.ended_at and now - blocker.ended_at > patience:  # a cancel cannot reach it
            why = f"run {blocker.id} blocks its worker's event loop"
            for each in tasks:
                each.end(cut_short(each.claim, f"It was given up, since {why}."), if_unstarted=not_started(why))
        return f"cannot go on with its async runs: {f'run {blocker.id}' if blocker else 'a job'} blocks the event loop"

    def _begin(self, attempt: Attempt, on_free: OnFree, of_the_thread: Context) -> None:
        attempt.start_its_clock()
        self._go_on(attempt, fresh_context(of_the_thread), processing(attempt), on_free)

    def _go_on(self, attempt: Attempt, context: Context, tasks: Iterator[Task], on_free: OnFree) -> None:
        """Up to its next task, or to its end."""

        def task_has_ended() -> None:
            self._tasks.pop(attempt)
            attempt.overdue_at += WAIT_SECONDS
            self.helpers.submit(partial(resume, time.monotonic()))

        def resume(since: float, _: Context) -> None:
            attempt.overdue_at += time.monotonic() - since - WAIT_SECONDS
            self._go_on(attempt, context, tasks, on_free)

        task = None
        try:
            task = context.run(next, tasks, None)
        except KeyboardInterrupt:
            pass  # the job's own, which has failed its attempt
        finally:
            if task:
                self._tasks[attempt] = task
                task.start(task_has_ended, on_start=partial(self._has_started, attempt))
            else:
                if attempt.was_thrown_into:
                    recover_thread()
                attempt.end(BROKEN)
                self._has_started(attempt)
                on_free(attempt)

    def _has_started(self, attempt: Attempt) -> None:
        if attempt in self._starting:
            self._starting.discard(attempt)
            self._started_at.append(time.monotonic())
            if len(self._starting) <= self._at_once // 2:
                self._on_room()
