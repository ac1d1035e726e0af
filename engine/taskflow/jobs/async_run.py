"""The types of a run's steps in async code. A type checker cannot tell from a call whether it will be awaited."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypeVar, cast, overload

from sqlalchemy.orm import Session

from taskflow.base.errors import RunFailed
from taskflow.base.options import Duration
from taskflow.jobs.current_run import CurrentRun, current_run
from taskflow.jobs.workflow.parts import Part

P = ParamSpec("P")
T = TypeVar("T")
Later = Coroutine[Any, Any, T]

if TYPE_CHECKING:

    class AsyncCalls:
        @overload
        def step(
            self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
        ) -> Later[T]: ...
        @overload
        def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Later[T]: ...
        def step(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...

        def commit(
            self, name: str, function: Callable[Concatenate[Session, P], T], /, *args: P.args, **kwargs: P.kwargs
        ) -> Later[T]: ...

    class AsyncRun(AsyncCalls, CurrentRun):  # type: ignore[misc]
        def using(  # type: ignore[override]
            self,
            *,
            tries: int | None = None,
            backoff: Duration | Sequence[Duration] | None = None,
            timeout: Duration | None = None,
        ) -> AsyncCalls: ...

        @overload  # type: ignore[override]
        def gather(
            self, name: str, given: Iterable[Part[T]], /, *, allow_failures: Literal[False] = False
        ) -> Later[list[T]]: ...
        @overload
        def gather(
            self, name: str, given: Iterable[Part[T]], /, *, allow_failures: bool
        ) -> Later[list[T | RunFailed]]: ...
        def gather(self, *args: Any, **kwargs: Any) -> Any: ...

        def call(self, name: str, part: Part[T], /) -> Later[T]: ...  # type: ignore[override]


def current_async_run() -> "AsyncRun":
    """The same object as `current_run()`, whose steps a type checker then lets an `async def` await."""
    return cast("AsyncRun", current_run())
