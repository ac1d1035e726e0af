"""Calling a user's function, whether it is plain or `async def`, and whatever decorates it."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache, partial
from types import CodeType, FunctionType, NoneType
from typing import Any, Protocol, Self, TypeVar

from taskflow.base.errors import Permanent
from taskflow.base.forks import ForkEndsHere
from taskflow.base.tasks import Task


class Overseer(Protocol):
    """The attempt on whose behalf functions are called."""

    def before_call(self, function: Callable[..., Any]) -> Callable[[], None] | None:
        """It may raise. What it returns is called on the loop, just before the first line of an `async def`."""

    def while_waiting(self, cancel: Callable[[], object]) -> AbstractContextManager[object]:
        """Entered around each wait for a task, with the function that cancels it."""


overseer: ContextVar[Overseer | None] = ContextVar("attempt", default=None)
F = TypeVar("F")
_dropped: ContextVar[list[CodeType] | None] = ContextVar("coroutines_never_awaited", default=None)
#: To ask whether one of these is awaitable would take longer than a short job.
_PLAIN = {NoneType, bool, int, float, str, list, dict}
#: The code of each job that is an `async def`.
_async_jobs: set[CodeType] = set()


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Returns once the function's body has run to its end. A coroutine runs on the process's one event loop."""
    with Invocation(function) as invocation:
        task = invocation.begin(args, kwargs)
        while task:
            with its.while_waiting(task.cancel) if (its := overseer.get()) else nullcontext():
                task.join()
            task = invocation.go_on()
    return invocation.value


class Invocation(AbstractContextManager["Invocation"]):
    """One call, for a caller that chooses how to wait for each of its tasks. After the last, it has its `value`."""

    value: Any = None
    _task: Task | None = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._dropped: list[CodeType] = []

    def __enter__(self) -> Self:
        _listen_for_dropped_coroutines()
        self._token = _dropped.set(self._dropped)
        return self

    def begin(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Task | None:
        function, its = self._function, overseer.get()
        on_the_loop = its.before_call(function) if its and getattr(function, "delegates", None) is not True else None
        with ForkEndsHere():
            value = function(*args, **kwargs)
        return self._take(value, on_the_loop)

    def go_on(self) -> Task | None:
        """Its task has ended."""
        assert self._task is not None
        return self._take(self._task.result(), None)

    def __exit__(self, kind: object, *_: object) -> None:
        if self._task:
            self._task.close()
        _dropped.reset(self._token)
        if kind is None and (self._dropped or type(self.value) not in _PLAIN):
            self._refuse_what_has_not_run()

    def _take(self, value: Any, on_the_loop: Callable[[], None] | None) -> Task | None:
        self.value = value
        is_to_come = type(value) not in _PLAIN and (inspect.isawaitable(value) or isinstance(value, Future))
        self._task = Task(value, on_the_loop) if is_to_come else None
        return self._task

    def _refuse_what_has_not_run(self) -> None:
        for code in self._dropped:
            name = code.co_name
            if code in _async_bodies(self._function):
                raise Permanent(f"A decorator called {name} and dropped its coroutine. It must return or await it.")
            if code in _async_jobs:
                raise Permanent(f"The async job {name} was called but never awaited. Await it, or dispatch it.")
        value = self.value
        if inspect.isasyncgen(value) or (inspect.isgenerator(value) and value.gi_code.co_name != "<genexpr>"):
            raise Permanent(f"{value.__name__} is a generator, so calling it does not run its body.")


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


def is_an_async_def(function: Callable[..., Any]) -> bool:
    """As `inspect.iscoroutinefunction`, which takes longer than a short job."""
    if type(function) is FunctionType and not vars(function):  # so it bears no mark
        return bool(function.__code__.co_flags & inspect.CO_COROUTINE)
    return inspect.iscoroutinefunction(function)


def is_generator(function: Callable[..., Any]) -> bool:
    """Under a decorator too, since nothing would show whether that has run it to its end."""
    layers = (function, innermost(function))
    return any(inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each) for each in layers)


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
