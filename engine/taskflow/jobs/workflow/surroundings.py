"""What an async workflow's own code is doing outside its steps. On a loop that the job has made, little shows.

asyncio has no public list of what a loop is going to call, or of what a task waits for, so this reads private names.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from taskflow.base.event_loop import Timer, scope

#: A task that spins on `sleep(0)` never waits.
MAX_SPINS = 1000
_BETWEEN_TASKS = {"asyncio.tasks", "asyncio.taskgroups", "asyncio.locks", "asyncio.queues"}


class Surroundings:
    def __init__(self, package: str) -> None:
        """`package` is that of the workflow's code. The timers and tasks of libraries are none of its business."""
        self._loop: Any = asyncio.get_running_loop()
        self._package = package
        self._scope = own if (own := scope.get()) and own.root and own.root.get_loop() is self._loop else None
        #: The task of the job's function.
        self.root = self._scope.root if self._scope else None

    @property
    def has_ended(self) -> bool:
        return bool(self.root and self.root.done())

    @property
    def timers_fired(self) -> int:
        return self._scope.fired if self._scope else 0

    def timers(self) -> list[Timer]:
        own = self._scope.timers.copy() if self._scope else ()
        return [each for each in own if each.package in (self._package, "asyncio")]

    def awaits_the_world(self, besides: Iterable[asyncio.Task[Any] | None]) -> bool:
        if not self._scope:
            return False
        own = {self.root, *(task for task, package in self._scope.tasks.items() if package == self._package)}
        return any(_awaits_the_world(each, self._package) for each in own - {*besides} if each and not each.done())

    async def settle(self) -> None:
        """Let its tasks run until they all wait."""
        for _ in range(MAX_SPINS):
            await asyncio.sleep(0)
            ready = (each for each in self._loop._ready.copy() if not each.cancelled())
            if not any(not self._scope or each._context.get(scope) is self._scope for each in ready):
                return


def unseen(task: Any) -> Callable[[], bool]:
    """For a task in which an exception is raised. Tells whether it has ended with that, and nobody has noticed."""
    is_awaited = task is None or bool(task._callbacks)
    return lambda: not is_awaited and task.done() and bool(task._log_traceback)


def _awaits_the_world(task: Any, package: str) -> bool:
    """Whether it waits for a socket, a thread or a library, and not for another task or a step."""
    awaited = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        module = frame.f_globals.get("__name__", "")
        if module in _BETWEEN_TASKS or module.startswith("taskflow.jobs."):
            return False
        if module.partition(".")[0] not in (package, "taskflow"):
            return True
        awaited = awaited.cr_await
    return type(task._fut_waiter) is asyncio.Future  # as from `run_in_executor`
