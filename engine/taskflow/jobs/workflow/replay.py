"""One pass through a workflow's function, against the steps that earlier passes recorded.

A workflow gives what the plain function would give, or it stops and says why. So it may catch only what a step's own
code raised, and how a part ended. All else that is raised inside `with replay:` stops the pass.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, NoReturn

from taskflow.base.errors import BadInput, Interrupted, Permanent, Suspended
from taskflow.database import OUTAGES, cause_of, in_a_transaction
from taskflow.hosting.keys import Undecryptable
from taskflow.jobs.workflow.journal import Journal, Owner
from taskflow.jobs.workflow.origins import Origin
from taskflow.jobs.workflow.records import Records
from taskflow.jobs.workflow.step import CALLS, WAITS, Pending, Step
from taskflow.ledger.claims import Ending, Outcome, Wait
from taskflow.ledger.tables import Cause
from taskflow.ledger.workflow_tables import Kind

MAX_STEPS = 10_000
#: A run that is held looks again this often, and whenever a worker starts.
HOLD_SECONDS = 300
NO_KEY = "None of the keys that this worker has can decrypt what the run has recorded."
#: The step whose function is running here, with its pass.
running_step: ContextVar["tuple[Replay, Step] | None"] = ContextVar("running_step", default=None)
#: The attempt no longer owns its run, so nothing that it does can be recorded.
INTERRUPTED = Outcome(Ending.HANDED_BACK, "The attempt was interrupted.")
_AGAIN = Outcome(Ending.SUSPENDED, "Starts a new pass, as a test has asked.")


class Raised(NamedTuple):
    """An exception by itself may be false, as one with a `__len__` is."""

    error: Exception


class Replay:
    def __init__(self, owner: Owner, *, one_step_a_pass: bool = False) -> None:
        self.journal = Journal(owner)
        #: Once it is set, the attempt ends so, or as if the job had raised that, whatever the job goes on to do.
        self.stopped: Outcome | Raised | None = None
        #: Whether the job's function has returned or raised.
        self.is_over = False
        self.reached: dict[str, Step] = {}
        self.under_way: set[Step] = set()
        #: For each step with a timeout whose function is running: when that is up, and how the attempt then ends.
        self.deadlines: dict[Step, tuple[float, Callable[[], Outcome]]] = {}
        #: The signals that a `wait_for_any` has given.
        self.signals_taken: set[str] = set()
        #: The steps that have ended, until their values have been searched for secrets.
        self.unsearched: deque[Step] = deque()
        self.one_step_a_pass = one_step_a_pass
        self._has_news = False
        #: The position of the last step whose end the workflow has seen.
        self.latest = 0
        self._taken = 0
        self._repeats: dict[str, int] = {}
        self._placing, self._reading = threading.Lock(), threading.Lock()
        self._records: Records | None = None

    def __enter__(self) -> None:
        if self.stopped:
            raise Suspended

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Interrupted):
            self.stopped = INTERRUPTED
        elif isinstance(error, OUTAGES):
            self.stop(away(cause_of(error)))
        elif isinstance(error, Undecryptable):
            self.hold(NO_KEY)
        elif isinstance(error, Exception):
            self.stop(Permanent(str(error)) if isinstance(error, BadInput) else error)

    @property
    def records(self) -> Records:
        if self._records is None:
            with self._reading:  # not a `cached_property`, whose lock in Python 3.11 all workflows would share
                if self._records is None:
                    self._records = Records(self.journal.read_all())
        return self._records

    # A step's way.

    def reach(self, name: str, kind: Kind, origin: Origin | None) -> Step:
        """It does not wait, so async steps are reached in the order of the code."""
        outer = running[1] if (running := running_step.get()) and running[0] is self else None
        name, recorded = self._as_a_repeat(name, kind)
        if problem := self._misuse(name, kind, outer):
            raise Permanent(problem)
        recorded = recorded or self.records.reach(name)
        origin = origin._replace(inside=outer.key) if origin and outer else origin
        is_replayed = bool(recorded and recorded.finished_at)
        step = Step(name, kind, origin, recorded, recorded.name if recorded else name, outer, is_replayed, self.latest)
        if misfit := self.records.misfit(step):
            self.hold(misfit)
        self.reached[name] = step
        self.under_way.add(step)
        return step

    def admit(self, step: Step) -> None:
        """Before a step does anything."""
        if step.origin and not step.has_ended and (step.kind in CALLS or not step.recorded):
            self.refuse_a_rename(step)
            self.journal.confirm_owner()
        self.journal.save()
        if self.one_step_a_pass and self.under_way <= {step} and not step.inside:
            self.start_again_if_due()
            self.refuse_to_leave_out_a_step()

    def refuse_a_rename(self, step: Step) -> None:
        if old := self.records.predecessor_of(step):
            reason = f"The new step {step.name!r} may be the recorded step {old!r}, renamed, so it was not run."
            self.hold(reason, cause=Cause.RENAMED)

    def place(self, step: Step) -> int | None:
        """The position to record with its end, if nothing else can end before it. Otherwise `release` gives it one."""
        if len(self.under_way) == 1 and not (step.inside or step.position or self.journal.unsaved):
            step.position = self._next_position()
        return step.position

    def release(self, step: Step) -> None:
        """The workflow is about to learn how the step ended."""
        self.under_way.discard(step)
        self.unsearched.append(step)
        recorded: Any = step.recorded
        if step.is_replayed and recorded.position and recorded.cancelled == step.cancelled:
            self.latest = max(self.latest, recorded.position)
            return
        if not step.inside:
            if not step.position or step.position < self.latest:
                step.position = self._next_position()
            self.latest, self._has_news = step.position, True
        if step.settle or (recorded.position, recorded.timers) != (step.position, step.timers):
            self.journal.unsaved[step] = None

    def reach_again_what_is_inside(self, outer: Step) -> None:
        """Its function has raised, and may be called again in this pass. Nothing has acted on their failures."""
        for inner in [each for each in self.reached.copy().values() if each.is_within(outer)]:
            del self.reached[inner.name]
            self._repeats.pop(inner.name, None)
            self.journal.unsaved.pop(inner, None)
            self.journal.reliably(partial(self.journal.read_again, inner))
            self.records.add(inner.name, inner.recorded)

    # Stopping.

    def stop(self, why: Outcome | Exception) -> NoReturn:
        self.stopped = self.stopped or (Raised(why) if isinstance(why, Exception) else why)
        raise Suspended

    def hold(self, reason: str, detail: str | None = None, *, cause: Cause = Cause.HELD) -> NoReturn:
        """The reason is stored in clear, and the detail is encrypted."""
        self.stop(Outcome(Ending.SUSPENDED, reason, detail, cause=cause, delay=HOLD_SECONDS))

    def prepare_to_suspend(self, pending: Sequence[Pending]) -> None:
        self.journal.save(everything=True)
        first = _gatherer(pending)
        awaited = {each.step.key for each in pending if first and each is not first}
        if awaited != self.records.awaited:
            self.journal.change((self.records.awaited - awaited, {"awaited": False}), (awaited, {"awaited": True}))
            self.records.awaited = awaited

    def suspend(self, pending: Sequence[Pending]) -> NoReturn:
        """Until any of them is over. `prepare_to_suspend` comes first."""
        wait = Wait(
            gathering=first.gathering if (first := _gatherer(pending)) else None,
            until=min((each.until for each in pending if each.until), default=None),
            signals=tuple(name for each in pending for name in each.signals),
        )
        self.stop(Outcome(Ending.SUSPENDED, " ".join(each.reason for each in pending), wait=wait))

    # For tests that replay after every step.

    def start_again_if_due(self) -> None:
        """A failure stands only once the workflow goes on from it, so the new pass waits for that."""
        if self._has_news and not any(step.settle for step in self.journal.unsaved):
            self.journal.save()
            self.stop(_AGAIN)

    def refuse_to_leave_out_a_step(self) -> None:
        """Outside a test, that may be a deploy's doing."""
        if name := self.records.left_out():
            self.hold(f"This pass has not reached the step {name!r}, which an earlier one recorded.")

    def _as_a_repeat(self, name: str, kind: Kind) -> tuple[str, Any]:
        """A call that has raised may be made again under its name. Each time is a step of its own."""
        if kind not in CALLS or name not in self.reached:
            return name, None
        number = self._repeats.get(name, 1)
        last = self.reached[f"{name} #{number}" if number > 1 else name]
        if last.failure is None:
            return name, None
        self._repeats[name] = number + 1
        again, before = f"{name} #{number + 1}", self.records.get(name)
        # 0.2.0 kept only the last of them.
        stands_for_all = before and before.raised and not before.failures and not self.records.get(again)
        return again, before if stands_for_all else None

    def _next_position(self) -> int:
        with self._placing:
            self._taken = max(self._taken, self.records.last_position) + 1
            return self._taken

    def _misuse(self, name: str, kind: Kind, outer: Step | None) -> str | None:
        if self.journal.owner.stored:
            return f"The {kind} {name!r} comes after completing(), which has ended the run."
        if in_a_transaction() or self.journal.owner.is_completing:
            return f"The {kind} {name!r} is inside a transaction, which it must not be. For writes, use run.commit()."
        if outer and kind in WAITS:
            return inside_a_step(name, kind, outer)
        if name in self.reached:
            return f'The name {name!r} is used twice in this run. In a loop, write f"{name}-{{number}}".'
        if len(self.reached) >= MAX_STEPS:
            return f"A run may have {MAX_STEPS:,} steps. For more, gather parts or keep a cursor."
        return None


def _gatherer(pending: Sequence[Pending]) -> Pending | None:
    """The one that the run's own row names. Only there can it name another step than itself, as for an undo."""
    gathering = [each for each in pending if each.gathering]
    return min(
        gathering, key=lambda each: bool(each.step.recorded and each.step.recorded.id == each.gathering), default=None
    )


def away(cause: str) -> Outcome:
    return Outcome(Ending.HANDED_BACK, "The database was away, so the pass was given up", cause, delay=1)


def inside_a_step(name: str, kind: Kind, other: Step) -> str:
    return (
        f"The {kind} {name!r} begins before the {other.kind} {other.name!r} is over, and has to wait. "
        "That would unwind the other, which would then be called again. Move it out of that step, or after it."
    )
