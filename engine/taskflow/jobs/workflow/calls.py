"""The steps that call a function, and cursors."""

import asyncio
import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from taskflow.calling import call
from taskflow.database import after_commit, transaction
from taskflow.database.errors import outlast_outage
from taskflow.database.joining import host_has_changes
from taskflow.database.schema import db_now
from taskflow.errors import Permanent, Postpone
from taskflow.jobs.codec import Unstorable
from taskflow.jobs.values import ValueType, returned_by, value_type
from taskflow.jobs.workflow.exceptions import dump_exception, load_exception
from taskflow.jobs.workflow.renames import Origin
from taskflow.jobs.workflow.replay import Replay, Step
from taskflow.keys import seal, unseal
from taskflow.ledger.steps import Recorded, lock_as_owner
from taskflow.tracing import trace_step


class Call:
    """What a `step` or a `commit` calls."""

    def __init__(
        self, replay: Replay, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._replay, self._function, self._args, self._kwargs = replay, function, args, kwargs
        if not callable(function):
            raise Permanent(f"{name!r} needs a function and its arguments, not the value that it returns.")
        with _About(name):  # before the function has had its effect
            self._type = returned_by(function)
        self._began = time.monotonic()

    def origin(self, named_at: Origin) -> Origin:
        return named_at.calling(self._function, (self._args, self._kwargs))

    def step(self, step: Step) -> Any:
        if not step.recorded:
            with self._calling(step):
                value = call(self._function, *self._args, **self._kwargs)
            self._keep(step, value)
        return self._value(step)

    async def async_step(self, step: Step) -> Any:
        """The function runs in the job's own task, where a timeout can cancel it."""
        if not step.recorded:
            with self._calling(step):
                value = self._function(*self._args, **self._kwargs)
                while inspect.isawaitable(value):
                    value = await value
            await asyncio.to_thread(self._keep, step, value)
        return self._value(step)

    def commit(self, step: Step) -> Any:
        if not step.recorded:
            with transaction() as db:
                with self._calling(step):
                    value = call(self._function, db, *self._args, **self._kwargs)
                _refuse_to_lose_the_apps_changes(step.name)
                with _About(step.name):
                    self._record(step, value=(stored := self._type.dump(value)) and seal(stored))
        return self._value(step)

    @contextmanager
    def _calling(self, step: Step) -> Iterator[None]:
        try:
            with trace_step(self._replay.owner.claim, step.name):
                yield
        except Postpone:
            raise
        except (Exception, asyncio.CancelledError) as error:
            # Only `asyncio.timeout` and its like cancel a step and then go on.
            caught = error if isinstance(error, Exception) else TimeoutError(f"{step.name!r} was cancelled.")
            self._replay.failed(step, error, lambda: self._record(step, raised=seal(dump_exception(caught))))
            raise

    def _keep(self, step: Step, value: Any) -> None:
        """The effect has happened, so the step is recorded even if its value cannot be."""
        _refuse_to_lose_the_apps_changes(step.name)
        try:
            columns = {"value": (stored := self._type.dump(value)) and seal(stored)}
        except Unstorable as error:
            columns = {"error": seal(str(error))}
        outlast_outage(lambda: self._record(step, **columns))

    def _value(self, step: Step) -> Any:
        """In its stored form on the first pass too, so that every pass sees the same."""
        assert step.recorded is not None
        if step.recorded.raised:
            self._replay.failed(step, error := load_exception(unseal(step.recorded.raised)), lambda: None)
            raise error
        if step.recorded.error:
            raise Permanent(
                f"The step {step.name!r} has run, but its value {unseal(step.recorded.error)}. To have a retry "
                f"call it again, use `taskflow runs:forget-step {step.recorded.run_id}` with its name."
            )
        return _stored_value(step.name, self._type, step.recorded)

    def _record(self, step: Step, **columns: Any) -> None:
        self._replay.record_call(step, time.monotonic() - self._began, **columns)


class Cursor:
    """How far a loop has got. Its type is that of its start."""

    def __init__(self, replay: Replay, step: Step, start: Any) -> None:
        self._replay, self._step = replay, step
        annotation: Any = Any if start is None else type(start)
        with _About(step.name):
            self._type = value_type(annotation)
        self.value: Any = _stored_value(step.name, self._type, step.recorded) if step.recorded else start

    def move(self, to: Any) -> None:
        """Inside `transaction()`, it commits with that block's writes, which then happen exactly once."""
        with _About(self._step.name):
            stored = self._type.dump(to)
        last = self._step.recorded
        with transaction() as db:
            if last and stored == (last.value and unseal(last.value)):  # no progress, so no new tries
                lock_as_owner(db, self._replay.owner.claim)
            else:
                self._replay.record(db, self._step, value=stored and seal(stored), finished_at=db_now())
            after_commit(db, lambda: setattr(self, "value", self._type.load(stored)))


def _refuse_to_lose_the_apps_changes(name: str) -> None:
    if host_has_changes():
        raise Permanent(
            f"The step {name!r} ended while the app's session had changes that were not committed, which a wait or "
            "a retry would lose. Commit them in a step, or make them through the `db` that run.commit() passes."
        )


def _stored_value(name: str, kind: ValueType, recorded: Recorded) -> Any:
    with _About(name):
        return kind.load(recorded.value and unseal(recorded.value))


class _About:
    """Names the step whose value cannot be stored or read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Unstorable):
            raise Permanent(f"The value of {self._name!r} {error}.") from None
