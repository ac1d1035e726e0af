"""An attempt in progress: what its process keeps about it, and how it is ended, from inside or from outside."""

import asyncio
import math
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NoReturn, cast

from sqlalchemy.orm import Session

from taskflow.base.calling import is_an_async_def, overseer
from taskflow.base.errors import Interrupted, Permanent, Suspended
from taskflow.base.greenlets import interrupter
from taskflow.base.masking import masked
from taskflow.base.options import MAX_SECONDS
from taskflow.base.tasks import Task, running_loop
from taskflow.database import after_commit
from taskflow.jobs.output import Output
from taskflow.jobs.workflow.passes import Pass
from taskflow.ledger.batches import outcomes_of
from taskflow.ledger.claims import MAX_BACKDATING, SILENT, Claim, Ending, Outcome, Report, Timing, not_started
from taskflow.ledger.outcomes import Ended, end_attempts
from taskflow.ledger.run_secrets import secrets_in_sealed
from taskflow.ledger.tables import Cause

#: How long an interrupted job may take to clean up before its process exits without it.
UNWIND_SECONDS = 3
_current = cast("ContextVar[Attempt | None]", overseer)


class Attempt:
    #: The job's function, without its decorators.
    function: Any = None
    #: For tests, which then show whatever differs between passes.
    one_step_a_pass = False
    # Each of these is made when it is first needed, so that other jobs pay nothing.
    workflow: Pass | None = None
    #: What `current_run()` gives.
    view: Any = None
    _secrets: list[str] | None = None
    #: As the child process that executes it has last said.
    has_undos_elsewhere = False
    #: Whether a step has raised MemoryError, which the job may have caught.
    ran_out_of_memory = False
    #: Whether `completing()` is open, which may be in another thread than the job's code.
    is_completing = False
    #: Whether its job takes batches, even if this one has a single run.
    is_a_batch = False

    def __init__(
        self,
        claim: Claim,
        on_end: Callable[["Attempt"], None],
        *,
        by_hand: bool = False,
        may_start: Callable[[bool], bool] | None = None,
    ) -> None:
        """`may_start` is asked just before the user's first code, and is told whether it may wait for the ledger."""
        self.claim = claim
        #: Whether a person started this as a command, and is watching its output.
        self.by_hand = by_hand
        self.output = Output(echo=by_hand)
        self.start_its_clock()
        #: When it was last known to own its run.
        self.owned_at = self.began if may_start else -math.inf
        #: Set once, by whichever comes first: the job's end, its timeout, a cancel or a shutdown.
        self.outcome: Outcome | None = None
        #: The run's state, once `completing()` has committed it, and the report that went with it.
        self.stored: str | None = None
        self.stored_report = SILENT
        #: When the outcome was set, whether the job was running then, and whether its thread got an exception for that.
        self.ended_at: float | None = None
        self.interrupted = self.was_thrown_into = False
        #: Whether a result may follow `completing()`.
        self.may_return = False
        #: What the job fails with, whatever it goes on to catch, return or raise.
        self.fault: Permanent | None = None
        #: How much is done, and of how much.
        self.progress: tuple[int | None, int | None] = (None, None)
        #: Whether any of the user's code has been called.
        self.has_started = False
        self._on_end = on_end
        self.may_start = may_start
        self._lock = threading.Lock()
        self._thread: int | None = None
        self._stop: Callable[[], object] | None = None
        self._callers_loop: asyncio.AbstractEventLoop | None = None

    def __repr__(self) -> str:
        return f"<run {self.id}, attempt {self.attempt}>"

    @property
    def id(self) -> int:
        return self.claim.run_id

    @property
    def attempt(self) -> int:
        return self.claim.attempt

    @property
    def running(self) -> bool:
        """Whether the job has been called and has not returned."""
        return self._thread is not None or self._stop is not None

    @property
    def age(self) -> float:
        return time.monotonic() - self.began

    @property
    def timing(self) -> Timing:
        now = time.monotonic()
        return Timing(self.began - now, max((self.ended_at or now) - now, -MAX_BACKDATING))

    @property
    def has_undos(self) -> bool:
        return self.workflow.has_undos if self.workflow else self.has_undos_elsewhere

    def first_deadline(self) -> tuple[float, Callable[[], Outcome]]:
        """Its own timeout or a running step's, and how the attempt then ends. From any thread."""
        own = self.overdue_at, self._timed_out
        return min([own, *self.workflow.replay.deadlines.copy().values()], key=itemgetter(0)) if self.workflow else own

    def note_deadline(self) -> None:
        """A step's has come or gone."""

    def end_if_overdue(self, now: float) -> None:
        if not self.outcome and (deadline := self.first_deadline())[0] < now:
            self.end(deadline[1]())

    def start_its_clock(self, *, after: float = 0) -> None:
        """`after` is how long its runner may take to get ready."""
        self.began = time.monotonic()
        self.overdue_at = self.began + after + (self.claim.timeout or MAX_SECONDS)

    def as_workflow(self) -> Pass:
        if self.workflow is None:
            self.workflow = Pass(self, self.function, self._callers_loop, one_step_a_pass=self.one_step_a_pass)
        return self.workflow

    def secrets(self) -> list[str]:
        """Those of its arguments, and of what its steps and signals have given so far."""
        if self._secrets is None:
            self._secrets = [it for each in self.claim.batch for it in secrets_in_sealed(each.arguments)]
        if self.workflow:
            self._secrets += self.workflow.new_secrets()
        return self._secrets

    def end_in(self, db: Session, outcome: Outcome) -> None:
        """From the job's own thread, end the attempt in this transaction. If it is over already, stop the job."""
        report = self.report()
        is_over = self.outcome or self.fault
        ended = [Ended(*each, self.timing) for each in outcomes_of(self.claim, replace(outcome, report=report))]
        states = [None] if is_over else end_attempts(db, ended)
        if None in states:
            raise Interrupted

        def note() -> None:
            self.stored, self.stored_report = states[0], report

        after_commit(db, note)

    def fail_with(self, fault: Permanent) -> NoReturn:
        """From the job's own code. A job that caught an ordinary exception would be done without its writes."""
        self.fault = fault
        raise Interrupted

    def report(self) -> Report:
        if not (text := self.output.text()) and self.progress == (None, None):
            return SILENT
        # It is kept with a batch's first run, whose page would not know the secrets of the others.
        return Report(masked(text, self.secrets()) if text and self.claim.members else text, *self.progress)

    def perform(self, body: Generator[Task, None, Outcome]) -> Generator[Task, None, Outcome]:
        """Call the job. Only in here can an interruption be raised."""
        self._callers_loop = running_loop()
        token = _current.set(self)
        try:
            try:
                with self._lock:
                    if self.outcome:
                        raise Interrupted
                    self._run_here()
                outcome = yield from body
            except BaseException as error:
                if self.fault:
                    raise self.fault.with_traceback(error.__traceback__) from None
                raise
            finally:
                with self._lock:
                    self._thread = None
            if self.fault:
                raise self.fault
            return outcome
        finally:
            self._thread = None  # again, since the interruption may have landed just above
            _current.reset(token)

    def end(self, outcome: Outcome, *, if_unstarted: Outcome | None = None) -> None:
        """Settle the outcome, unless it is settled, and interrupt the job if it is still running."""
        with self._lock:
            if self.outcome:
                return
            outcome = outcome if self.has_started else if_unstarted or outcome
            self.interrupted = self.running
            report = self.report()
            reported = outcome if report is outcome.report else replace(outcome, report=report)
            self.outcome, self.ended_at = reported, time.monotonic()
            if self._stop:
                self._stop()
            elif self._thread is not None:
                self.was_thrown_into = True
                self._interrupt(self._thread, lambda: self.running)
            self._on_end(self)  # before its own thread can go on to say that it is free

    @contextmanager
    def stopped_by(self, stop: Callable[[], object]) -> Iterator[None]:
        """While the job runs in a task or a child, `end` calls this, which must not wait.

        The block then ends with `Interrupted`. Another thread may leave it than the one that entered it.
        """
        try:
            with self._lock:
                if self.outcome:
                    raise Interrupted
                self._stop = stop
            yield
        finally:
            with self._lock:
                self._stop = None
                if self._thread:
                    self._run_here()
        if self.outcome:
            raise Interrupted

    def begin(self, *, may_wait: bool, is_next: bool) -> None:
        """Raises unless the user's code may start. With `is_next`, nothing else comes before that."""
        if self.may_start and not self.may_start(may_wait):
            why = "its claim could not be confirmed in time" if may_wait else "other jobs kept the event loop too long"
            raise Suspended(not_started(why))
        with self._lock:
            if self.outcome:
                raise Interrupted
            self.has_started = is_next

    def _timed_out(self) -> Outcome:
        excused = self.workflow and self.workflow.excused_by_an_outage()
        reason = f"The attempt timed out after {self.claim.timeout or MAX_SECONDS:g} s."
        where = self.workflow.whereabouts() if self.workflow else None
        return excused or Outcome(Ending.FAILED, reason, where, cause=Cause.TIMEOUT)

    def _run_here(self) -> None:
        self._thread, self._interrupt = threading.get_ident(), interrupter()

    def before_call(self, function: Callable[..., Any]) -> Callable[[], None] | None:
        """A run starts with the first of the user's code: a condition, a hook, a decorator or the job itself."""
        if self.has_started:
            return None
        is_async = is_an_async_def(function)
        self.begin(may_wait=True, is_next=not is_async)
        return partial(self.begin, may_wait=False, is_next=True) if is_async else None  # the loop may be busy for long

    def while_waiting(self, cancel: Callable[[], object]) -> AbstractContextManager[None]:
        """Meanwhile an interruption cancels the task, and reaches the thread only when that has ended."""
        is_the_jobs = threading.get_ident() == self._thread and not self._stop  # or its task has made a call of its own
        return self.stopped_by(cancel) if is_the_jobs else nullcontext()


# A forked child is a program of its own, which must not end its parent's attempt.
os.register_at_fork(after_in_child=lambda: _current.set(None))


def running_attempt() -> Attempt | None:
    return _current.get()


def current_attempt() -> Attempt:
    if attempt := _current.get():
        return attempt
    raise RuntimeError("current_run() works only inside a run. In a test, dispatch the job with the sync driver.")
