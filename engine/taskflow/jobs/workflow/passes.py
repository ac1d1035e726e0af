"""The life of a pass, from the first step that an attempt reaches to the way in which that attempt ends."""

import asyncio
import dis
import inspect
import traceback
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from taskflow.base.errors import Interrupted, Permanent, Postpone, Skip, Suspended
from taskflow.base.tasks import running_loop
from taskflow.jobs.workflow.actions import Action
from taskflow.jobs.workflow.exceptions import MAX_NESTING, leading_to
from taskflow.jobs.workflow.journal import Owner
from taskflow.jobs.workflow.replay import Raised, Replay, away
from taskflow.jobs.workflow.sequencer import Sequencer
from taskflow.jobs.workflow.step import CALLS, Step
from taskflow.jobs.workflow.whereabouts import naming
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
                    self.fails_for_good = _blame(replay, error)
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

    def excused_by_an_outage(self) -> Outcome | None:
        """How to end an attempt that has run out of time, if the engine has spent some of that on the database."""
        journal = self.replay.journal
        is_excused = journal.met_an_outage and len(journal.lost_commits) < 2
        return away("Waiting for it took up its time.") if is_excused else None

    def whereabouts(self) -> str | None:
        """For an attempt that is ended from outside, since a step is recorded only when its function has ended."""
        return naming(step.name for step in self.replay.under_way.copy() if step.kind in CALLS)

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


def _blame(replay: Replay, error: Exception) -> bool:
    """Settle the recorded failures that made the job raise this.

    Returns whether the run fails for good, since each further try would only replay such a failure.
    """
    by_failure = {id(step.failure): step for step in replay.reached.values() if step.failure is not None}
    causes = list(_steps_behind(error, by_failure, MAX_NESTING))
    if isinstance(error, Skip) or not causes or not all(step.has_ended for step, _ in causes):
        return False
    is_postponed = isinstance(error, Postpone)
    if again := [step for step, _ in causes if _is_the_last(replay, step) and (is_postponed or not step.has_tries)]:
        reopened = {"finished_at": None, "position": None, "value": None} | ({"failures": 0} if is_postponed else {})
        replay.journal.change(([step.key for step in again], reopened))
        return False
    if is_postponed:
        replay.hold(
            f"It postpones itself for the failure of {causes[0][0].name!r}, which stands, since other steps have come "
            "after it. To call a step again later, give it tries of its own, or raise Postpone inside it."
        )
    if blamed := [step.key for step, on_purpose in causes if on_purpose]:
        replay.journal.change((blamed, {"to_blame": True}))
    return bool(blamed)


def _steps_behind(
    error: BaseException, by_failure: dict[int, Step], depth: int, on_purpose: bool = True
) -> Iterator[tuple[Step, bool]]:
    """Each with whether the workflow meant to pass its failure on, and did not merely break while handling it."""
    if step := by_failure.get(id(error)):
        yield step, on_purpose
        return
    for earlier in leading_to(error) if depth else ():
        meant = earlier is not error.__context__ or earlier is error.__cause__ or _raised_by_handler(error, earlier)
        yield from _steps_behind(earlier, by_failure, depth - 1, on_purpose and meant)


def _raised_by_handler(error: BaseException, handled: BaseException) -> bool:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return False
    return any(frame is last.tb_frame for frame, _ in traceback.walk_tb(handled.__traceback__))


def _is_the_last(replay: Replay, step: Step) -> bool:
    """Whether nothing is recorded that may have come of its failure."""
    position = step.position or (step.recorded.position if step.recorded else None) or 0
    afters = [each.after for each in replay.reached.values() if each.recorded and each is not step]
    afters += [each.after for each in replay.records.unreached.values()]
    return bool(max(afters, default=0) < position)


def _below(unwound: BaseException | None, cause: Exception) -> Any:
    """The frames that `Suspended` passed through, and then those in which its cause was raised."""
    if not (isinstance(unwound, Suspended) and (first := unwound.__traceback__)):
        return cause.__traceback__
    last = first
    while last.tb_next and not last.tb_next.tb_frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        last = last.tb_next
    last.tb_next = cause.__traceback__
    return first
