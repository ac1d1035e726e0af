"""Calling a user's function, whether it is plain or `async def`, and whatever decorates it."""

import asyncio
import contextvars
import inspect
import os
import threading
import warnings
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache, partial
from types import CodeType
from typing import Any, TypeVar

from taskflow.base.errors import Permanent
from taskflow.base.event_loop import EventLoop, Scope, scope
from taskflow.base.forks import ForkEndsHere

#: Entered around each wait for a task, with the function that cancels it. An attempt sets this.
while_waiting: ContextVar[Callable[[Callable[[], object]], AbstractContextManager[object]]] = ContextVar(
    "while_waiting", default=lambda _cancel: nullcontext()
)
#: Told of each function that is about to be called, and may raise. What it returns is called on the loop, just before
#: the first line of an `async def`. An attempt sets this.
before_call: ContextVar[Callable[[Callable[..., Any]], Callable[[], None] | None]] = ContextVar(
    "before_call", default=lambda _function: None
)
F = TypeVar("F")
_THREAD = "taskflow event loop"
_NO_AWAITING = "A forked child cannot go on with its parent's event loop. End it with sys.exit() before any await."
_dropped: ContextVar[list[CodeType] | None] = ContextVar("coroutines_never_awaited", default=None)
#: The code of each job that is an `async def`.
_async_jobs: set[CodeType] = set()
#: The threads that are waiting for a task, each with the thread of that task's loop.
_waiting: dict[int, int | None] = {}


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Returns once the function's body has run to its end. A coroutine runs on the process's one event loop."""
    on_the_loop = None if getattr(function, "delegates", None) is True else before_call.get()(function)
    _listen_for_dropped_coroutines()
    dropped: list[CodeType] = []
    token = _dropped.set(dropped)
    try:
        with ForkEndsHere():
            result = function(*args, **kwargs)
        while inspect.isawaitable(result) or isinstance(result, Future):
            result, on_the_loop = _wait_for(result, on_the_loop), None
    finally:
        _dropped.reset(token)
    for code in dropped:
        if code in _async_bodies(function):
            raise Permanent(f"A decorator called {code.co_name} and dropped its coroutine. It must return or await it.")
        if code in _async_jobs:
            raise Permanent(f"The async job {code.co_name} was called but never awaited. Await it, or dispatch it.")
    if inspect.isasyncgen(result) or (inspect.isgenerator(result) and result.gi_code.co_name != "<genexpr>"):
        raise Permanent(f"{result.__name__} is a generator, so calling it does not run its body.")
    return result


def delegating(function: F) -> F:
    """Marks a job of the engine's that only goes on to `call` the user's code, so that its run starts then."""
    function.delegates = True  # type: ignore[attr-defined]
    return function


def innermost(function: Any) -> Any:
    """The function that a decorated one, a partial or a callable object stands for."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return innermost(function.func)
    if inspect.isroutine(function) or not callable(function):
        return function
    return inspect.unwrap(inspect.getattr_static(function, "__init__" if inspect.isclass(function) else "__call__"))


def must_be_awaited(job: Callable[..., Any]) -> None:
    """If this job is an `async def`, then whatever calls it and drops the coroutine fails."""
    if inspect.iscoroutinefunction(inner := innermost(job)):
        _async_jobs.add(inner.__code__)


def holds_up(thread: int) -> bool:
    """Whether that thread's work stands still for as long as the caller blocks."""
    return threading.get_ident() in (thread, _waiting.get(thread))


def running_loop() -> asyncio.AbstractEventLoop | None:
    return asyncio._get_running_loop()


def is_generator(function: Callable[..., Any]) -> bool:
    """Under a decorator too, since nothing would show whether that has run it to its end."""
    layers = (function, innermost(function))
    return any(inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each) for each in layers)


class _Loop:
    def __init__(self) -> None:
        self.loop = EventLoop()
        self.thread = threading.Thread(target=self._run, name=_THREAD, daemon=True)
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


os.register_at_fork(after_in_child=_forget_the_loop)


def _wait_for(awaitable: Awaitable[Any] | Future[Any], on_the_loop: Callable[[], None] | None) -> Any:
    """Waits until the task is over, even when it is cancelled, so that its clean-up counts as part of the job."""
    # Called from a task, as by the sync driver, it must not wait for the loop that it is holding up.
    nested = threading.current_thread().name == _THREAD
    runner = _Loop() if nested else _shared_loop()
    outcome: Future[tuple[Any, BaseException | None]] = Future()
    tasks: list[asyncio.Task[None]] = []

    async def run() -> None:
        scope.set(Scope(asyncio.current_task()))
        try:
            if on_the_loop:
                on_the_loop()
            with ForkEndsHere():
                value = await (asyncio.wrap_future(awaitable) if isinstance(awaitable, Future) else awaitable)
            outcome.set_result((value, None))
        except BaseException as error:
            if on_the_loop and inspect.iscoroutine(awaitable):
                awaitable.close()  # it may never have been awaited
            outcome.set_result((None, error))

    def cancelled_before_its_start(_: object) -> None:
        if not outcome.done():
            outcome.set_result((None, asyncio.CancelledError()))

    def start() -> None:
        tasks.append(runner.loop.create_task(run()))
        tasks[0].add_done_callback(cancelled_before_its_start)

    def cancel() -> None:
        runner.loop.call_soon_threadsafe(lambda: tasks and tasks[0].cancel())

    try:
        _waiting[threading.get_ident()] = runner.thread.ident
        runner.loop.call_soon_threadsafe(start, context=contextvars.copy_context())
        with while_waiting.get()(cancel):
            value, error = outcome.result()
    except BaseException:
        cancel()  # the interruption came before the wait had begun, or it is a Ctrl-C
        raise
    finally:
        _waiting.pop(threading.get_ident(), None)
        if nested:
            runner.close()
    if error is not None:
        raise error
    return value


def _async_bodies(function: Any, depth: int = 8) -> Iterator[CodeType]:
    """A decorator without `wraps` has the function in its closure, or in an attribute."""
    if inspect.iscoroutinefunction(inner := innermost(function)):
        yield inner.__code__
    held = list(getattr(function, "__dict__", {}).values())
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # it is empty
            held.append(cell.cell_contents)
    for each in held if depth else ():
        if inspect.isfunction(each):
            yield from _async_bodies(each, depth - 1)


@cache
def _listen_for_dropped_coroutines() -> None:
    """The interpreter calls this function as it frees one, whatever the warning filters say."""
    warn = warnings._warn_unawaited_coroutine  # type: ignore[attr-defined]

    def note(coroutine: Any) -> None:
        if (dropped := _dropped.get()) is not None:
            dropped.append(coroutine.cr_code)
        warn(coroutine)

    warnings._warn_unawaited_coroutine = note  # type: ignore[attr-defined]
