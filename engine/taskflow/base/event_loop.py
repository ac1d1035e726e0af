"""An event loop that knows whose its callbacks and timers are, so that a workflow's can be told from the rest."""

import asyncio
import sys
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary


@dataclass(eq=False)
class Scope:
    """One call of an async function, with the tasks that it starts."""

    root: asyncio.Task[Any] | None
    #: How many of its timers have fired, such as those of `asyncio.sleep` and `asyncio.timeout`.
    fired: int = 0
    #: Each with the top package of the code that started it.
    tasks: WeakKeyDictionary[asyncio.Task[Any], str] = field(default_factory=WeakKeyDictionary)
    started: Counter[str] = field(default_factory=Counter)


_BETWEEN_TASKS = {"asyncio.tasks", "asyncio.taskgroups", "asyncio.locks", "asyncio.queues"}
scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


@dataclass
class Timer:
    owner: Scope
    #: The top package of the code that set it, or `asyncio` if a task was made of asyncio's own coroutine.
    package: str
    callback: Callable[..., object]

    @property
    def is_a_sleep(self) -> bool:
        return getattr(self.callback, "__name__", "") == "_set_result_unless_cancelled"

    def __call__(self, *args: object) -> None:
        self.owner.fired += 1
        self.callback(*args)


class NumberedTask(asyncio.Task[Any]):
    """It hashes by its number, so that the sets which `asyncio.wait` gives iterate alike in every pass."""

    def __init__(self, number: int, *args: Any, **options: Any) -> None:
        self._hash = number
        super().__init__(*args, **options)

    def __hash__(self) -> int:
        return self._hash


class EventLoop(asyncio.SelectorEventLoop):
    def call_at(self, when: float, callback: Any, *args: Any, **options: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        if owner := scope.get():
            callback = Timer(owner, _package_of(sys._getframe(1)), callback)
        return super().call_at(when, callback, *args, **options)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        if not (owner := scope.get()) or self.get_task_factory():
            return super().create_task(coro, **options)
        package = _package_of(sys._getframe(1))
        owner.started[package] += 1
        owner.tasks[task := NumberedTask(owner.started[package], coro, loop=self, **options)] = package
        return task


def awaits_the_world(task: Any, package: str) -> bool:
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


# asyncio has no public list of what a loop is going to call.


def has_work(loop: Any, owner: Scope | None) -> bool:
    """Whether any of its tasks could go on at once."""
    return any(not each.cancelled() and (not owner or each._context.get(scope) is owner) for each in loop._ready.copy())


def pending_timers(loop: Any, owner: Scope | None) -> list[Timer]:
    """A handle that is cancelled has no callback."""
    callbacks = (each._callback for each in loop._scheduled)
    return [each for each in callbacks if isinstance(each, Timer) and each.owner is owner]


def unseen(task: Any) -> Callable[[], bool]:
    """For a task in which an exception is raised. Tells whether it has ended with that, and nobody has noticed."""
    is_awaited = task is None or bool(task._callbacks)
    return lambda: not is_awaited and task.done() and bool(task._log_traceback)


def _package_of(frame: FrameType | None) -> str:
    while frame and (module := frame.f_globals.get("__name__", "")) != "asyncio.events":
        if not module.startswith("asyncio."):
            return str(module.partition(".")[0])
        frame = frame.f_back
    return "asyncio"
