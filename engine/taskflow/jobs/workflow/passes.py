"""The life of a pass, from the first step that an attempt reaches to the way in which that attempt ends."""

import asyncio
import inspect
import time
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from taskflow.base.calling import running_loop
from taskflow.base.errors import Interrupted, Permanent, Suspended
from taskflow.jobs.workflow.actions import Action
from taskflow.jobs.workflow.blame import blame
from taskflow.jobs.workflow.journal import Owner
from taskflow.jobs.workflow.replay import Raised, Replay, away
from taskflow.jobs.workflow.sequencer import Sequencer
from taskflow.jobs.workflow.step import CALLS, Step
from taskflow.ledger.claims import Outcome
from taskflow.ledger.run_secrets import secrets_in_sealed
from taskflow.ledger.workflow_tables import Kind


class Pass:
    #: Whether the job has raised a recorded failure, which its further tries would only replay.
    fails_for_good = False

    def __init__(
        self, owner: Owner, function: Any, callers_loop: asyncio.AbstractEventLoop | None, *, one_step_a_pass: bool
    ) -> None:
        """A plain job may be executed from the `callers_loop`, as with the sync driver. That does not make it async."""
        self.replay = Replay(owner, one_step_a_pass=one_step_a_pass)
        self.function = function
        self._owner, self._callers_loop = owner, callers_loop
        self._sequencer: Sequencer | None = None
        self._coroutines: dict[Step, Coroutine[Any, Any, Any]] = {}

    def take(self, action: Action, caller: FrameType) -> Any:
        if (loop := running_loop()) in (None, self._callers_loop):
            return action.take()
        if action.step.inside:
            coroutine = action.take_inside_another()
        else:
            if not self._sequencer or self._sequencer.loop is not loop:
                self._sequencer = Sequencer(action.replay, caller.f_globals.get("__name__", "").partition(".")[0])
            coroutine = self._sequencer.take(action)
        self._coroutines[action.step] = coroutine
        return coroutine

    def refuse_to_finish_early(self) -> None:
        """As the job completes. It raises `Suspended` if the run must not be done."""
        with (replay := self.replay):
            if names := [each.name for each in replay.under_way.copy() if self._is_left_behind(each)]:
                raise Permanent(f"{min(names)!r} was never awaited. In async code, write `await run.…`.")
            if replay.one_step_a_pass:
                replay.refuse_to_leave_out_a_step()
            if not self._owner.stored:
                replay.journal.save()

    def end(self, error: BaseException | None) -> Outcome | None:
        """The job has returned, or raised this. If its pass was stopped, this gives or raises what counts instead."""
        replay = self.replay
        try:
            if isinstance(error, Interrupted):
                return None
            if self._sequencer:
                self._sequencer.close(has_returned=error is None)
            with suppress(Suspended), replay:
                if error is None:
                    self.refuse_to_finish_early()
                elif isinstance(error, Exception) and not self._owner.stored:
                    self.fails_for_good = blame(replay, error)
        finally:
            replay.is_over = True
            if self._sequencer:
                self._sequencer.abandon()
        if isinstance(replay.stopped, Raised):
            # It was raised inside the engine, and the way out through the job's code shows the line that led there.
            raise (cause := replay.stopped.error).with_traceback(_below(error, cause))
        return replay.stopped

    def hold_if_under_way(self, reason: str, detail: str) -> Outcome | None:
        """For what would fail any other run. A workflow with recorded steps has effects to stand by, so it waits."""
        with suppress(Suspended), (replay := self.replay):
            if replay.records:
                replay.hold(reason, detail)
        return replay.stopped if isinstance(replay.stopped, Outcome) else None

    def overdue_step(self) -> Outcome | None:
        """From any thread. How to end the attempt, if a step has passed its own timeout."""
        for deadline, outcome in self.replay.deadlines.copy().values():
            if time.monotonic() > deadline:
                return outcome()
        return None

    def excused_by_an_outage(self) -> Outcome | None:
        """How to end an attempt that has run out of time, if the engine has spent some of that on the database."""
        journal = self.replay.journal
        is_excused = journal.met_an_outage and len(journal.lost_commits) < 2
        return away("Waiting for it took up its time.") if is_excused else None

    @property
    def has_undos(self) -> bool:
        return any(step.kind == Kind.UNDO for step in self.replay.reached.copy().values())

    def new_secrets(self) -> Iterator[str]:
        """Those that its steps and signals have given since it was last asked."""
        with suppress(IndexError):
            while step := self.replay.unsearched.popleft():
                yield from secrets_in_sealed(step.recorded.value if step.recorded else None, name=step.name)

    def _is_left_behind(self, step: Step) -> bool:
        """One whose task was cancelled before it began is not, nor a wait that has lost a race."""
        if (coroutine := self._coroutines.get(step)) is None:
            return True
        state = inspect.getcoroutinestate(coroutine)
        return state == inspect.CORO_CREATED or (state != inspect.CORO_CLOSED and step.kind in CALLS)


def _below(unwound: BaseException | None, cause: Exception) -> Any:
    """The frames that `Suspended` passed through, and then those in which its cause was raised."""
    if not (isinstance(unwound, Suspended) and (first := unwound.__traceback__)):
        return cause.__traceback__
    last = first
    while last.tb_next and not last.tb_next.tb_frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        last = last.tb_next
    last.tb_next = cause.__traceback__
    return first
