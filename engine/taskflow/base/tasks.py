"""The process's one event loop, and the tasks in which it runs users' coroutines."""

import asyncio
import contextvars
import inspect
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

from taskflow.base.event_loop import EventLoop, Scope, scope
from taskflow.base.forks import ForkEndsHere
from taskflow.base.greenlets import keep_loops_to_their_greenlets
from taskflow.base.threads import Threads

T = TypeVar("T")
THREAD = "taskflow event loop"
THREADS_OF_A_KIND = 8
#: The kind of work that gets a thread at once, since the work that has the others may be waiting for it.
UNQUEUED = "unqueued"
_NO_AWAITING = "A forked child cannot go on with its parent's event loop. End it with sys.exit() before any await."
#: The threads that are waiting for a task, each with the thread of that task's loop.
_waiting: dict[int, int | None] = {}


class Task:
    """What a function has returned to be awaited. It gets a copy of the context in which this is made."""

    def __init__(self, awaitable: Awaitable[Any] | Future[Any], first: Callable[[], None] | None) -> None:
        """`first` is called on the loop just before it, and may raise."""
        self._awaitable, self._first = awaitable, first
        self._context = contextvars.copy_context()
        # Made in a task, as by the sync driver, it must not wait for the loop that it is holding up.
        self._is_nested = threading.current_thread().name == THREAD
        self._runner = _Loop() if self._is_nested else _shared_loop()
        self._task: asyncio.Task[None] | None = None
        self._scope: Scope | None = None
        self._is_cancelled = False
        self._ending: tuple[Any, BaseException | None] | None = None

    def start(self, on_end: Callable[[], object], on_start: Callable[[], object] = lambda: None) -> None:
        """Both are called on the loop. It ends only after its clean-up, even when it is cancelled."""
        self._on_end = [on_end]

        def create() -> None:
            self._task = self._runner.loop.create_task(self._run(on_start))
            self._task.add_done_callback(self._end)  # if it is cancelled before its first line
            if self._is_cancelled:
                self._task.cancel()

        self._runner.loop.call_soon_threadsafe(create, context=self._context)

    def join(self) -> None:
        """Start it, and hold this thread until it has ended."""
        (ended := threading.Lock()).acquire()
        try:
            _waiting[threading.get_ident()] = self._runner.thread.ident
            self.start(ended.release)
            ended.acquire()
        except BaseException as error:  # a Ctrl-C
            self.cancel()
            self._ending = None, error
        finally:
            _waiting.pop(threading.get_ident(), None)
            if self._is_nested:
                self._runner.close()

    def cancel(self) -> None:
        """From any thread, even before its start."""
        self._runner.loop.call_soon_threadsafe(self._cancel)

    def has_the_loop(self) -> bool:
        """From any thread: whether it is running just now, or a task that it has started."""
        current = asyncio.current_task(self._runner.loop)
        return bool(self._scope and current and (current is self._task or current in self._scope.tasks))

    def result(self) -> Any:
        (value, error), self._ending = self._ending or (None, asyncio.CancelledError()), None
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # or its traceback would keep it, with all that the job's frames hold

    def close(self) -> None:
        """It has ended, or will never start."""
        if inspect.iscoroutine(it := self._awaitable) and inspect.getcoroutinestate(it) == inspect.CORO_CREATED:
            it.close()

    def _cancel(self) -> None:
        self._is_cancelled = True
        if self._task:
            self._task.cancel()

    def _end(self, *_: object) -> None:
        if self._on_end:
            self._on_end.pop()()

    async def _run(self, on_start: Callable[[], object]) -> None:
        scope.set(own := Scope(task := asyncio.current_task()))
        if task:
            task.remove_done_callback(self._end)  # which would take another turn of the loop
        self._scope = own
        try:
            on_start()
            if self._first:
                self._first()
            with ForkEndsHere():
                it = self._awaitable
                value = await (asyncio.wrap_future(it) if isinstance(it, Future) else it)
            self._ending = self._ending or (value, None)
        except BaseException as error:
            self._ending = self._ending or (None, error)
        self._end()  # not at the loop's next turn: the next task may block it, for a connection that this one has


def call_on_the_loop(function: Callable[[], object]) -> None:
    _shared_loop().loop.call_soon_threadsafe(function, context=contextvars.Context())


async def in_a_thread(function: Callable[..., T], /, *args: Any, of: str = "records") -> T:
    """As `asyncio.to_thread`, whose few threads the users' own calls may all have. Each kind `of` work has its own."""
    call = partial(contextvars.copy_context().run, function, *args)
    return await _threads(of).submit(call)


@cache
def _threads(name: str) -> Threads:
    return Threads(name, sys.maxsize if name == UNQUEUED else THREADS_OF_A_KIND)


def holds_up(thread: int) -> bool:
    """Whether that thread's work stands still for as long as the caller blocks."""
    return threading.get_ident() in (thread, _waiting.get(thread))


def running_loop() -> asyncio.AbstractEventLoop | None:
    return asyncio._get_running_loop()


class _Loop:
    def __init__(self) -> None:
        keep_loops_to_their_greenlets()
        self.loop = EventLoop()
        self.thread = threading.Thread(target=self._run, name=THREAD, daemon=True)
        self._closing = False
        self.thread.start()

    def close(self) -> None:
        self._closing = True
        self.loop.call_soon_threadsafe(self.loop.stop)

    def _run(self) -> None:
        while not self._closing:
            # Those come from some task, which must not end all the others.
            with suppress(SystemExit, KeyboardInterrupt), ForkEndsHere(_NO_AWAITING):
                self.loop.run_forever()
        self.loop.close()


_loops: list[_Loop] = []
_starting = threading.RLock()


def _shared_loop() -> _Loop:
    if not _loops:
        with _starting:
            if not _loops:
                _loops.append(_Loop())
    return _loops[0]


def _forget_the_loop() -> None:
    global _starting
    _starting = threading.RLock()
    for each in _loops:  # if the child gets back to it, it must not run the tasks of other jobs
        each.loop.stop()
        for handle in each.loop._ready:  # type: ignore[attr-defined]
            handle._cancelled = True
    _loops.clear()
    _waiting.clear()
    _threads.cache_clear()


os.register_at_fork(after_in_child=_forget_the_loop)
