"""What a workflow's code calls: methods of `current_run()`, which an `async def` job awaits, and a cursor's."""

import asyncio
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from types import FrameType
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, cast, overload

from sqlalchemy.orm import Session

from taskflow.base import options
from taskflow.base.errors import BadInput, Permanent, RunFailed
from taskflow.base.options import Duration
from taskflow.database import after_commit
from taskflow.database.belonging import beside_the_apps_writes
from taskflow.database.bounded import bounded_transaction
from taskflow.database.schema import db_now
from taskflow.hosting.keys import seal, unseal
from taskflow.jobs.values.codec import Unstorable
from taskflow.jobs.values.returned import value_type
from taskflow.jobs.workflow.arguments import Arguments
from taskflow.jobs.workflow.calls import Call, Policy, storing
from taskflow.jobs.workflow.commits import Commit
from taskflow.jobs.workflow.fingerprints import fingerprints
from taskflow.jobs.workflow.origins import Origin, digest_of_call
from taskflow.jobs.workflow.parts import Gather, GatherOfOne, Part, Undo, checked, origin_with
from taskflow.jobs.workflow.passes import Pass
from taskflow.jobs.workflow.replay import Replay
from taskflow.jobs.workflow.step import Step, step_name
from taskflow.jobs.workflow.waits import AnySignalWait, SignalWait, Sleep, end_of, length_of, signal_names
from taskflow.ledger.steps import lock_as_owner
from taskflow.ledger.workflow_tables import Kind

P = ParamSpec("P")
T = TypeVar("T")
_MONTH = timedelta(days=30)
_PLAIN = Policy()


class Cursor:
    """How far a loop has got. Its type is that of its start."""

    def __init__(self, replay: Replay, step: Step, start: Any) -> None:
        self._replay, self._step = replay, step
        replay.under_way.discard(step)
        if not step.recorded:
            replay.refuse_a_rename(step)
        annotation: Any = Any if start is None else type(start)
        with storing(step.name):
            self._type = value_type(annotation)
        try:
            self.value: Any = self._type.replay(self._stored()) if step.recorded else start
        except Unstorable as error:
            replay.hold(f"The recorded value of the cursor {step.name!r} cannot be read", f"It {error}.")

    def move(self, to: Any) -> None:
        """It commits with the writes of `transaction()` or of the app's session, which then happen exactly once."""
        with self._replay:
            with storing(self._step.name):
                stored = self._type.dump(to)
            self._replay.journal.save()
            with beside_the_apps_writes(f"A move of the cursor {self._step.name!r}"):
                self._replay.journal.reliably(lambda: self._move(stored), self._step)

    def _move(self, stored: str | None) -> None:
        journal = self._replay.journal
        with bounded_transaction() as db:
            if self._step.recorded and stored == self._stored():  # no progress, so no new tries
                lock_as_owner(db, journal.owner.claim)
            else:
                journal.record(db, self._step, value=stored and seal(stored), finished_at=db_now())
            after_commit(db, lambda: setattr(self, "value", self._type.replay(stored)))

    def _stored(self) -> str | None:
        recorded = self._step.recorded
        return unseal(recorded.value) if recorded and recorded.value else None


class Calls:
    """The steps that call a function. `run.using` returns these alone, with another policy."""

    def __init__(self, current_pass: Callable[[], Pass], policy: Policy = _PLAIN) -> None:
        self._pass, self._policy = current_pass, policy

    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the function once in this run, and keep its value."""
        return self._call(Kind.STEP, name, function, args, kwargs)

    def commit(
        self, name: str, function: Callable[Concatenate[Session, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """A step that calls `function(db, …)`, whose writes commit together with it, and so happen exactly once."""
        return self._call(Kind.COMMIT, name, function, args, kwargs)

    def _call(
        self, kind: Kind, name: str, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> T:
        current, caller = self._pass(), sys._getframe(2)
        with (replay := current.replay):
            name = step_name(name)
            if not callable(function):
                raise Permanent(f"{name!r} needs a function and its arguments, not the value that it returns.")
            given = Arguments(function, args, kwargs, caller, current.function, supplied=kind == Kind.COMMIT)
            digest = digest_of_call(function, args, kwargs) if replay.records.has_digests else None
            origin = _origin(caller, digest, given.callee, fingerprints(given.data()), None, given.state())
            step = replay.reach(name, kind, origin)
            action = (Commit if kind == Kind.COMMIT else Call)(replay, step, function, given, self._policy)
        return cast(T, current.take(action, caller))


class Workflow(Calls):
    def using(
        self,
        *,
        tries: int | None = None,
        backoff: Duration | Sequence[Duration] | None = None,
        timeout: Duration | None = None,
    ) -> Calls:
        """For one step: tries of its own, 2 and 8 seconds apart by default, and a timeout for each."""
        with self._pass().replay:
            if backoff is not None and tries is None:
                raise BadInput("A step's backoff needs its tries, as in run.using(tries=5, backoff=10).")
            policy = Policy(
                None if tries is None else options.count("tries", tries),
                options.backoff((2, 8) if backoff is None else backoff),
                None if timeout is None else length_of("timeout", timeout),
            )
        return Calls(self._pass, policy)

    @overload
    def gather(self, name: str, given: Iterable[Part[T]], /, *, allow_failures: Literal[False] = False) -> list[T]: ...
    @overload
    def gather(self, name: str, given: Iterable[Part[T]], /, *, allow_failures: bool) -> list[T | RunFailed]: ...
    def gather(self, name: str, given: Iterable[Part], /, *, allow_failures: bool = False) -> Any:
        """Queue the parts, wait until all have ended, and return their results in order.

        With `allow_failures`, a `RunFailed` stands for each that has none. Without, that raises `PartsFailed`.
        """
        with (replay := self._pass().replay):
            origin, name = _origin(caller := sys._getframe(1)), step_name(name)
            if isinstance(given, list | tuple):
                origin = origin_with(given := checked(name, given), origin)
            action = Gather(replay, replay.reach(name, Kind.GATHER, origin), given, allow_failures)
        return self._pass().take(action, caller)

    def call(self, name: str, part: Part[T], /) -> T:
        """A gather of one."""
        with (replay := self._pass().replay):
            origin = origin_with(checked(name := step_name(name), [part]), _origin(caller := sys._getframe(1)))
            action = GatherOfOne(replay, replay.reach(name, Kind.GATHER, origin), [part], False)
        return cast(T, self._pass().take(action, caller))

    def undo(self, name: str, part: Part, /) -> Any:
        """Have the part run if this run fails for good or is cancelled, to take back the step before this."""
        with (replay := self._pass().replay):
            origin = origin_with(checked(name := step_name(name), [part]), _origin(caller := sys._getframe(1)))
            action = Undo(replay, replay.reach(name, Kind.UNDO, origin._replace(callee="undo")), part)
        taken = self._pass().take(action, caller)
        return taken and asyncio.ensure_future(taken)  # so that it stands even if nobody awaits it

    def sleep(self, name: str, until: Duration | datetime, /) -> Any:
        """Wait for this long from the first pass, or until this time."""
        with (replay := self._pass().replay):
            action = Sleep(replay, replay.reach(step_name(name), Kind.SLEEP, None), end_of("sleep", until))
        return self._pass().take(action, sys._getframe(1))

    def wait_for(self, name: str, /, timeout: Duration | datetime = _MONTH) -> Any:
        """The value of the signal with this name, or None if it did not come in time."""
        with (replay := self._pass().replay):
            step = replay.reach(options.signal_name(name), Kind.SIGNAL, None)
            action = SignalWait(replay, step, end_of("timeout", timeout))
        return self._pass().take(action, sys._getframe(1))

    def wait_for_any(self, name: str, signals: Sequence[str], /, timeout: Duration | datetime = _MONTH) -> Any:
        """The name and the value of the first of these signals to come, or None if none did in time."""
        with (replay := self._pass().replay):
            step = replay.reach(step_name(name), Kind.ANY_SIGNAL, None)
            action = AnySignalWait(replay, step, end_of("timeout", timeout), signal_names(signals))
        return self._pass().take(action, sys._getframe(1))

    def cursor(self, name: str, /, start: Any = None) -> Cursor:
        """A place in a loop that outlasts the attempt. It is not awaited."""
        with (replay := self._pass().replay):
            return Cursor(replay, replay.reach(step_name(name), Kind.CURSOR, _origin(sys._getframe(1))), start)

    def renamed(self, old: str, new: str) -> None:
        """Have the step `new` take the record of `old`, in runs that have one. Call it before either."""
        with (replay := self._pass().replay):
            replay.records.rename(step_name(old), step_name(new))

    def removed(self, name: str) -> None:
        """Say that this step is gone, and that no new step is its successor."""
        with (replay := self._pass().replay):
            replay.records.rename(step_name(name), None)


def _origin(caller: FrameType, *call: Any) -> Origin:
    return Origin(caller.f_globals.get("__name__", ""), caller.f_code.co_qualname, *call)
