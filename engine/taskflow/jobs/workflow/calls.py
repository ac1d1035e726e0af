"""The steps that call a function, with their tries and timeouts."""

import asyncio
import inspect
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from traceback import walk_tb
from typing import Any, NamedTuple

from taskflow import clock
from taskflow.base.calling import call
from taskflow.base.errors import Permanent, Postpone, Skip
from taskflow.base.event_loop import scope
from taskflow.base.masking import secrets_among
from taskflow.base.tasks import in_a_thread
from taskflow.database import OUTAGES
from taskflow.database.bounded import bounded_transaction
from taskflow.database.errors import affects_every_row
from taskflow.database.host_work import uncommitted
from taskflow.database.transactions import hosts_transactions
from taskflow.hosting import settings
from taskflow.hosting.keys import seal, unseal
from taskflow.jobs.tracing import trace_step
from taskflow.jobs.values.codec import Unstorable
from taskflow.jobs.values.returned import returned_by
from taskflow.jobs.workflow.actions import Action
from taskflow.jobs.workflow.arguments import Arguments
from taskflow.jobs.workflow.exceptions import dump_exception, load_exception, with_tracebacks_of
from taskflow.jobs.workflow.fingerprints import fingerprints
from taskflow.jobs.workflow.journal import identity
from taskflow.jobs.workflow.replay import Replay, running_step
from taskflow.jobs.workflow.step import Pending, Step
from taskflow.ledger.claims import Ending, FailedStep, Outcome
from taskflow.ledger.tables import Cause
from taskflow.ledger.transitions import backoff_after

#: An async step that blocks its loop cannot be cancelled. This much later, its attempt is ended from outside.
GRACE_SECONDS = 1
_OWN_STATEMENTS = {"taskflow.jobs.dispatch", "taskflow.ledger.signals", "taskflow.operations.results"}


class Policy(NamedTuple):
    """With no tries of its own, a step that raises is called again on the job's next try."""

    tries: int | None = None
    backoff: list[float] = [0]  # noqa: RUF012
    timeout: float | None = None


class Call(Action):
    def __init__(
        self, replay: Replay, step: Step, function: Callable[..., Any], arguments: Arguments, policy: Policy
    ) -> None:
        super().__init__(replay, step)
        self.function, self._arguments, self._policy = function, arguments, policy
        step.has_tries = policy.tries is not None
        self.began = time.monotonic()
        self._error: BaseException | None = None
        self._before = step.origin and step.origin.arguments
        self._watched = arguments.values
        self._secrets: str | None = None
        self._may_start = False
        #: A value that this pass has stored, and need not read back.
        self._known: dict[str | None, Any] = {}
        try:
            self._type = returned_by(function)  # before the function has had its effect
        except Unstorable:
            with self.reading() if step.is_replayed else storing(step.name):
                raise

    def advance(self) -> Pending | None:
        while not self._is_over():
            if pending := self._start():
                return pending
            self.go_on()
        return None

    def prepare(self) -> None:
        self._may_start = self._start() is None

    async def advance_async(self) -> Pending | None:
        """The function runs in the job's own task, which a timeout can cancel."""
        while not self._is_over():
            if not self._may_start and (pending := await in_a_thread(self._start)):
                return pending
            self._may_start = False
            self._watch_what_it_gets()
            try:
                value = await self._awaited()
            except (Exception, asyncio.CancelledError) as error:
                if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                    raise
                await in_a_thread(self.failed, error)
            else:
                await in_a_thread(self._keep, value)
        return None

    def go_on(self) -> None:
        try:
            with self.calling():
                value = call(self.function, *self._arguments.args, **self._arguments.kwargs)
        except Exception as error:
            self.failed(error)
        else:
            self._keep(value)

    def result(self) -> Any:
        recorded, name = self.step.recorded, self.step.name
        assert recorded is not None
        if recorded.error:
            raise Permanent(
                f"The step {name!r} has run, but its value {unseal(recorded.error)}. Once the code is mended, "
                f"`taskflow queue:retry {recorded.run_id} --from` with its name calls it again."
            )
        if self.step.is_replayed and self._arguments.objects and recorded.origin:
            with self.reading("change to an argument"):
                self._arguments.make_again(self.replay.records.origin_of(recorded).changes or {})
        if recorded.value in self._known:
            return self._known[recorded.value]
        if not recorded.raised:
            with self.reading():
                return self._type.replay(recorded.value and unseal(recorded.value))
        with self.reading("exception"):
            failure = load_exception(unseal(recorded.raised), self._used_what_was_not_kept)
        self.step.failure = with_tracebacks_of(self._error, failure)
        return None

    @contextmanager
    def calling(self, grace: float = 0) -> Iterator[None]:
        step, timeout = self.step, self._policy.timeout
        self.began = time.monotonic()
        if timeout == 0:
            raise self._timeout()
        inside, outside = running_step.set((self.replay, step)), scope.set(None)
        try:
            if timeout:
                self.replay.deadlines[step] = self.began + timeout + grace, self._timed_out
                self.journal.owner.note_deadline()
            with trace_step(self.journal.owner.claim, step.name):
                yield
        finally:
            if self.replay.deadlines.pop(step, None):
                self.journal.owner.note_deadline()
            self.ended_at = clock.now()
            running_step.reset(inside)
            scope.reset(outside)

    def failed(self, error: BaseException) -> None:
        step = self.step
        self.journal.owner.ran_out_of_memory |= isinstance(error, MemoryError)
        if isinstance(error, Postpone):
            self.replay.stop(error)
        if _is_the_engines_outage(error):
            raise error
        self.replay.reach_again_what_is_inside(step)
        if changed := self.changed_argument():
            self._write(partial(self.record, error=seal(changed)))
            return
        try:
            columns = self._after(error).row(stands=step.has_tries)
        except Unstorable as problem:
            error.add_note(f"The workflow cannot catch this exception of the step {step.name!r}, since it {problem}.")
            self.replay.stop(error if isinstance(error, Exception) else RuntimeError(error))

        def record() -> None:
            with bounded_transaction() as db:
                self.journal.record(db, step, is_progress=False, **columns)

        self._write(record)
        if columns["until"] is None:
            self._error, step.settle = error, lambda _: {}

    def record(self, **columns: Any) -> None:
        took, position = time.monotonic() - self.began, self.replay.place(self.step)
        self.journal.record_call(self.step, took, secrets=self._secrets, position=position, **columns)

    def stored(self, value: Any) -> str | None:
        sealed = (stored := self._type.dump(value)) and seal(stored)
        self._known = {sealed: value} if self._type.is_simple(value) else {}
        return sealed

    def changed_argument(self) -> str | None:
        """The rest of a sentence about its value, if it has made a change that no later pass would see."""
        origin = self.step.origin
        if not (self._arguments.may_change and origin):
            return None
        before, now = self._before or {}, fingerprints(self._watched())
        if name := next((name for name in now if before.get(name, now[name]) != now[name]), None):
            return (
                f"is not all that it gave: it, or a task beside it, has changed its argument {name}, which no later "
                "pass would see. Give it a copy, and return what it has made"
            )
        try:
            self.step.origin = origin._replace(changes=self._arguments.changes_since(origin.state or {}) or None)
        except Unstorable as error:
            return (
                f"is not all that it gave: what it has assigned to one of {', '.join(self._arguments.objects)} {error}"
            )
        return None

    def refuse_to_lose_the_apps_changes(self) -> None:
        if uncommitted() or ((theirs := hosts_transactions()) and theirs.writes_elsewhere()):
            raise Permanent(
                f"The step {self.step.name!r} ended while the app's session had changes that were not committed, which "
                "a wait or a retry would lose. Commit them in a step, or make them through the `db` of run.commit()."
            )

    def _is_over(self) -> bool:
        return self.step.has_ended or self.step.cancelled or self._error is not None

    def _start(self) -> Pending | None:
        """Or else it waits out its backoff."""
        step = self.step
        if step.recorded and step.recorded.until and step.has_tries and settings().queue_connection != "sync":
            if not step.recorded.overdue:
                self.journal.reliably(partial(self.journal.read_again, step))
            if not step.recorded.overdue:
                tries = f"try {step.recorded.failures + 1} of {self._policy.tries}"
                reason = f"Waits until {clock.iso(step.recorded.until)} for {tries} at the step {step.name!r}."
                return Pending(step, reason, step.recorded.until)
        self.replay.admit(step)
        self.ended_at = None
        self._secrets = seal(json.dumps(found)) if (found := secrets_among(self._arguments.given)) else None
        return None

    def _watch_what_it_gets(self) -> None:
        """Other tasks may have changed an argument by now, and may assign to a variable while the function awaits."""
        self._watched = self._arguments.values().copy().copy
        self._before = fingerprints(self._watched())

    async def _awaited(self) -> Any:
        with self.calling(GRACE_SECONDS):
            try:
                async with asyncio.timeout(self._policy.timeout) as limit:
                    value = self.function(*self._arguments.args, **self._arguments.kwargs)
                    while inspect.isawaitable(value):
                        value = await value
                    return value
            except TimeoutError:
                if limit.expired():
                    raise self._timeout() from None
                raise

    def _keep(self, value: Any) -> None:
        """The effect has happened, so the step is recorded even if its value cannot be."""
        try:
            changed = self.changed_argument()
            columns = {"error": seal(changed)} if changed else {"value": self.stored(value)}
        except Unstorable as error:
            columns = {"error": seal(str(error))}
        try:
            self.refuse_to_lose_the_apps_changes()
        except OUTAGES:  # of the app's connection, which the next pass opens anew
            self._write(partial(self.record, **columns))
            raise
        self._write(partial(self.record, **columns))

    def _write(self, record: Callable[[], None]) -> None:
        step = self.step
        with step.writing:
            self.journal.reliably(lambda: None if step.cancelled or step.has_ended else record(), step)

    def _after(self, error: BaseException) -> FailedStep:
        step, policy = self.step, self._policy
        failures = 1 + (step.recorded.failures if step.recorded else 0)
        has_another_try = failures < (policy.tries or 0) and not isinstance(error, Permanent | Skip)
        columns = {"raised": seal(dump_exception(error)), "secrets": self._secrets, "failures": failures}
        backoff = backoff_after(failures, policy.backoff) if has_another_try else None
        return FailedStep(identity(step) | columns, time.monotonic() - self.began, backoff)

    def _timeout(self) -> TimeoutError:
        return TimeoutError(f"The step {self.step.name!r} timed out after {self._policy.timeout:g} s.")

    def _timed_out(self) -> Outcome:
        """A thread is stopped as for the job's own timeout. The next pass finds the failure, and goes on from there."""
        failed = self._after(error := self._timeout())._replace(took=self._policy.timeout or 0)
        return Outcome(Ending.SUSPENDED, str(error), cause=Cause.TIMEOUT, failed_step=failed)

    def _used_what_was_not_kept(self, what: str) -> None:
        problem = Permanent(
            f"The workflow used {what}, which could not be kept with the failure of the step {self.step.name!r}. "
            "Read what is needed from it inside the step, and raise or return that."
        )
        if self.replay.is_over:
            raise problem
        self.replay.stop(problem)


def _is_the_engines_outage(error: BaseException) -> bool:
    """As when the step's function is a job's `dispatch`."""
    if not (isinstance(error, OUTAGES) and affects_every_row(error)):
        return False
    return any(frame.f_globals.get("__name__") in _OWN_STATEMENTS for frame, _ in walk_tb(error.__traceback__))


@contextmanager
def storing(name: str) -> Iterator[None]:
    try:
        yield
    except Unstorable as error:
        raise Permanent(f"The value of {name!r} {error}.") from None
