"""The workflow's methods of `current_run()`. In an `async def` job, each gives something to await."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Concatenate, ParamSpec

from sqlalchemy.orm import Session

from taskflow import options
from taskflow.calling import running_loop
from taskflow.errors import Interrupted, Permanent
from taskflow.jobs.workflow import parts, waits
from taskflow.jobs.workflow.calls import Call, Cursor
from taskflow.jobs.workflow.parts import Part
from taskflow.jobs.workflow.renames import Origin
from taskflow.jobs.workflow.replay import Replay, Step, step_name
from taskflow.ledger.claims import Claim, Outcome
from taskflow.ledger.workflow_tables import Kind
from taskflow.options import Duration

P = ParamSpec("P")


class Workflow:
    claim: Claim
    owned_at: float
    stored: str | None
    #: A plain job may be executed by async code, as with the sync driver. That does not make it async.
    _callers_loop: asyncio.AbstractEventLoop | None = None
    # Made at the first step, so that other jobs pay nothing.
    _pass: Replay | None = None
    _tasks: frozenset[asyncio.Task[Any]] = frozenset()

    def step(self, name: str, function: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Call the function once in this run, and keep its value."""
        made = Call(self._replay(), step_name(name), function, args, kwargs)
        return self._take(name, Kind.STEP, made.origin(_caller()), made.step, made.async_step)

    def commit(
        self, name: str, function: Callable[Concatenate[Session, P], Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> Any:
        """A step that calls `function(db, …)`, whose writes commit together with it, and so happen exactly once."""
        made = Call(self._replay(), step_name(name), function, args, kwargs)
        return self._take(name, Kind.COMMIT, made.origin(_caller()), made.commit)

    def gather(self, name: str, given: Iterable[Part], /, *, allow_failures: bool = False) -> Any:
        """Queue the parts, wait until all have ended, and return their results in order.

        With `allow_failures`, a `RunFailed` stands for each that has none. Without, that raises `PartsFailed`.
        """
        return self._take(name, Kind.GATHER, _caller(), partial(parts.gather, self._replay(), given, allow_failures))

    def call(self, name: str, part: Part, /) -> Any:
        """A gather of one."""
        return self._take(
            name, Kind.GATHER, _caller(), lambda step: parts.gather(self._replay(), [part], False, step)[0]
        )

    def sleep(self, name: str, until: Duration | datetime, /) -> Any:
        """Wait for this long from the first pass, or until this time."""
        return self._take(name, Kind.SLEEP, None, partial(waits.sleep, self._replay(), waits.end_of("sleep", until)))

    def wait_for(self, name: str, /, timeout: Duration | datetime = timedelta(days=30)) -> Any:
        """The value of the signal with this name, or None if it did not come in time."""
        wait = partial(waits.wait_for, self._replay(), waits.end_of("timeout", timeout))
        return self._take(options.signal_name(name), Kind.SIGNAL, None, wait)

    def cursor(self, name: str, /, start: Any = None) -> Cursor:
        """A place in a loop that outlasts the attempt. It is not awaited."""
        replay = self._replay()
        step = replay.reach(step_name(name), Kind.CURSOR, _caller())
        replay.leave(step)
        replay.admit(step)
        return Cursor(replay, step, start)

    def renamed(self, old: str, new: str) -> None:
        """Have the step `new` take the record of `old`, in runs that have one. Call it before either."""
        self._replay().rename(step_name(old), step_name(new))

    def removed(self, name: str) -> None:
        """Say that this step is gone, and that no new step is its successor."""
        self._replay().rename(step_name(name), None)

    # For the queue itself.

    def unfinished(self) -> Outcome | None:
        """As the job ends: the suspension that must keep it from being done, if there is one."""
        if self._pass is None:
            return None
        if not self._pass.suspension and (names := [each.name for each in self._pass.under_way.copy()]):
            raise Permanent(f"{min(names)!r} was never awaited. In async code, write `await run.…`.")
        return self._pass.suspension

    def end_the_pass(self, error: BaseException | None) -> None:
        """A step that is still running in a task gets to record its effect, unless the attempt is over."""
        try:
            while not isinstance(error, Interrupted) and any(each.get_loop().is_running() for each in self._tasks):
                time.sleep(0.01)
        finally:
            for task in (each for each in self._tasks if each.get_loop().is_running()):
                task.get_loop().call_soon_threadsafe(task.cancel)
        if self._pass and isinstance(error, Exception):
            self._pass.blame(error)

    def _replay(self) -> Replay:
        self._pass = self._pass or Replay(self)
        return self._pass

    def _take(
        self,
        name: str,
        kind: Kind,
        origin: Origin | None,
        blocking: Callable[[Step], Any],
        awaiting: Callable[[Step], Awaitable[Any]] | None = None,
    ) -> Any:
        replay = self._replay()
        step = replay.reach(step_name(name), kind, origin)
        if running_loop() not in (None, self._callers_loop):
            return self._take_async(step, awaiting or (lambda step: asyncio.to_thread(blocking, step)))
        try:
            replay.admit(step)
            return blocking(step)
        finally:
            replay.leave(step)

    async def _take_async(self, step: Step, body: Callable[[Step], Awaitable[Any]]) -> Any:
        mine = set(filter(None, [asyncio.current_task()]))
        self._tasks |= mine
        try:
            await asyncio.sleep(0)  # so that the steps beside it are reached, and not taken for renamed ones
            await asyncio.to_thread(self._replay().admit, step)
            return await body(step)
        finally:
            self._tasks -= mine
            self._replay().leave(step)


def _caller() -> Origin:
    return Origin.of(sys._getframe(2))
