"""The runner for `async def` jobs, which hold no thread while they wait. It stops one by cancelling its task.

What comes before and after the task may block: middleware, an entry's conditions, the end of a workflow's pass, the
host's teardown. A few threads take turns at that, so that the loop runs nothing but the jobs' own coroutines.
"""

import threading
from collections.abc import Callable, Iterator
from contextvars import Context
from functools import partial
from queue import SimpleQueue

from taskflow.base.tasks import Task
from taskflow.hosting.logs.background import BackgroundLog
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.broker import broker
from taskflow.jobs.contexts import fresh_context
from taskflow.jobs.middleware import KEPT_FROM_STARTING, processing
from taskflow.worker.leaked_locks import recover_thread
from taskflow.worker.runners import OnFree

log = BackgroundLog(__name__)
#: Unless the worker has more threads than this, or fewer async runs.
HELPERS = 16
#: How many runs may wait for each of them, and for how long before that counts as their own time.
WAITING, WAIT_SECONDS = 8, 600
_Turn = Callable[[Context], None]


class LoopRunner:
    def __init__(self, threads: int, async_runs: int, on_room: Callable[[], None]) -> None:
        self._helpers = min(async_runs, max(threads, HELPERS))
        self._at_once = WAITING * self._helpers
        self._on_room = on_room if async_runs > self._at_once else lambda: None
        self._turns: SimpleQueue[_Turn] = SimpleQueue()
        #: Those whose task has yet to get its first turn on the loop.
        self._starting: set[Attempt] = set()
        self._unused = threading.Lock()

    def room(self) -> int:
        """Little more than it can start at once, so that a blocked loop leaves the rest to other workers."""
        return max(self._at_once - len(self._starting), 0)

    def start(self, attempt: Attempt, on_free: OnFree) -> None:
        if self._unused.acquire(blocking=False):
            for _ in range(self._helpers):
                threading.Thread(target=self._help, name="async runs", daemon=True).start()
        self._starting.add(attempt)
        attempt.start_its_clock(after=WAIT_SECONDS)
        self._turns.put(partial(self._begin, attempt, on_free))

    def _help(self) -> None:
        own = Context()
        own.run(broker.emit_after, "worker_thread_boot", threading.current_thread())
        while True:
            try:
                self._turns.get()(own)
            except BaseException as error:
                log.error("An async run could not be taken on.", exc_info=error)

    def _begin(self, attempt: Attempt, on_free: OnFree, of_the_thread: Context) -> None:
        attempt.start_its_clock()
        self._go_on(attempt, fresh_context(of_the_thread), processing(attempt), on_free)

    def _go_on(self, attempt: Attempt, context: Context, tasks: Iterator[Task], on_free: OnFree) -> None:
        """Up to its next task, or to its end."""
        task = None
        try:
            task = context.run(next, tasks, None)
        finally:
            if task:
                resume = partial(self._turns.put, lambda _: self._go_on(attempt, context, tasks, on_free))
                task.start(on_end=resume, on_start=partial(self._has_started, attempt))
            else:
                if attempt.was_thrown_into:
                    recover_thread()
                attempt.end(KEPT_FROM_STARTING)
                self._has_started(attempt)
                on_free(attempt)

    def _has_started(self, attempt: Attempt) -> None:
        if attempt in self._starting:
            self._starting.discard(attempt)
            if len(self._starting) <= self._at_once // 2:
                self._on_room()
