"""An event loop that knows whose its callbacks and timers are, so that a workflow's can be told from the rest."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from taskflow.base.child_watcher import lend_child_watcher


class Scope:
    """One call of an async function, with the tasks that it starts."""

    def __init__(self, root: asyncio.Task[Any] | None) -> None:
        self.root = root
        #: How many of its timers have fired, such as those of `asyncio.sleep` and `asyncio.timeout`.
        self.fired = 0
        #: Those that have neither fired nor been cancelled.
        self.timers: set[Timer] = set()
        self.started: defaultdict[str, int] = defaultdict(int)

    @cached_property
    def tasks(self) -> WeakKeyDictionary[asyncio.Task[Any], str]:
        """Each with the top package of the code that started it."""
        return WeakKeyDictionary()


scope: ContextVar[Scope | None] = ContextVar("scope", default=None)
#: The tasks that were made as an exception passed, to close something, as `async with` may. Each has its class.
made_while_handling: WeakKeyDictionary[Any, type[BaseException]] = WeakKeyDictionary()


@dataclass(eq=False)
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
        self.owner.timers.discard(self)
        self.callback(*args)


class NumberedTask(asyncio.Task[Any]):
    """It hashes by its number, so that the sets which `asyncio.wait` gives iterate alike in every pass."""

    def __init__(self, number: int, *args: Any, **options: Any) -> None:
        self._hash = number
        super().__init__(*args, **options)

    def __hash__(self) -> int:
        return self._hash


class EventLoop(asyncio.SelectorEventLoop):
    _is_woken = False

    def call_at(self, when: float, callback: Any, *args: Any, **options: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        if owner := scope.get():
            owner.timers.add(callback := Timer(owner, _package_of(sys._getframe(1)), callback))
        return super().call_at(when, callback, *args, **options)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        if not (owner := scope.get()) or self.get_task_factory():
            task = super().create_task(coro, **options)
        else:
            package = _package_of(sys._getframe(1))
            owner.started[package] += 1
            owner.tasks[task := NumberedTask(owner.started[package], coro, loop=self, **options)] = package
        # Not the tasks of an `except` block's own work, which may forget a commit like any other.
        if (passing := sys.exc_info()[0]) and getattr(coro, "__name__", None) == "close":
            made_while_handling[task] = passing
        return task

    def _write_to_self(self) -> None:
        """Once for all that other threads hand it meanwhile, since each write lets go of the GIL."""
        try:
            if not self._is_woken:
                self._is_woken = True
                super()._write_to_self()  # type: ignore[misc]
        except BaseException:  # an interruption, which may have come before the write
            self._is_woken = False
            raise

    def _read_from_self(self) -> None:
        try:
            super()._read_from_self()  # type: ignore[misc]
        finally:
            self._is_woken = False  # it looks at what it has been handed before it sleeps again

    def _timer_handle_cancelled(self, handle: Any) -> None:
        if isinstance(timer := handle._callback, Timer):
            timer.owner.timers.discard(timer)
        super()._timer_handle_cancelled(handle)  # type: ignore[misc]

    def _make_subprocess_transport(self, *args: Any, **options: Any) -> Any:
        lend_child_watcher()
        return super()._make_subprocess_transport(*args, **options)  # type: ignore[misc]


def _package_of(frame: FrameType | None) -> str:
    while frame and (module := frame.f_globals.get("__name__", "")) != "asyncio.events":
        if not module.startswith("asyncio."):
            return str(module.partition(".")[0])
        frame = frame.f_back
    return "asyncio"
