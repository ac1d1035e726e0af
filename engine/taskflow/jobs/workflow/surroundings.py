"""What an async workflow's own code is doing outside its steps. On a loop that the job has made, little shows."""

import asyncio
from collections.abc import Iterable
from typing import Any

from taskflow.base.event_loop import Timer, awaits_the_world, has_work, pending_timers, scope

#: A task that spins on `sleep(0)` never waits.
MAX_SPINS = 1000


class Surroundings:
    def __init__(self, package: str) -> None:
        """`package` is that of the workflow's code. The timers and tasks of libraries are none of its business."""
        self._loop, self._package = asyncio.get_running_loop(), package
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
        return [each for each in pending_timers(self._loop, self._scope) if each.package in (self._package, "asyncio")]

    def awaits_the_world(self, besides: Iterable[asyncio.Task[Any] | None]) -> bool:
        if not self._scope:
            return False
        own = {self.root, *(task for task, package in self._scope.tasks.items() if package == self._package)}
        return any(awaits_the_world(each, self._package) for each in own - {*besides} if each and not each.done())

    async def settle(self) -> None:
        """Let its tasks run until they all wait."""
        for _ in range(MAX_SPINS):
            await asyncio.sleep(0)
            if not has_work(self._loop, self._scope):
                return
