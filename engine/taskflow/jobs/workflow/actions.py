"""What all kinds of step have in common."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from typing import Any

from sqlalchemy.orm import Session

from taskflow.base.errors import Permanent
from taskflow.base.tasks import in_a_thread
from taskflow.database.host_work import all_sessions, expire_unchanged
from taskflow.jobs.values.codec import Unstorable
from taskflow.jobs.workflow.replay import Replay, inside_a_step
from taskflow.jobs.workflow.step import WAITS, Pending, Step
from taskflow.ledger.workflow_tables import Kind


class Action(AbstractContextManager["Action"]):
    """Takes a step to its end, and reads what the workflow gets from it."""

    #: When it ended, by which steps that ran side by side are put in order.
    ended_at: datetime | None = None

    def __init__(self, replay: Replay, step: Step) -> None:
        self.replay, self.journal, self.step = replay, replay.journal, step

    def __exit__(self, kind: object, *_: object) -> None:
        """Outside the pass's door, so that the step's own failure is the workflow's to catch."""
        self.replay.under_way.discard(self.step)
        if kind is None and self.step.failure is not None:
            raise self.step.failure

    def take(self) -> Any:
        """For code that is not async."""
        with self, self.replay:
            value = self._finish_unless(None if self.step.is_replayed else self.advance())
            if self.replay.one_step_a_pass and not self.replay.under_way:
                self.replay.start_again_if_due()
            return value

    async def take_inside_another(self) -> Any:
        """For async code in a step's function. Only the end of that step matters to the order of a pass."""
        with self, self.replay:
            return self._finish_unless(None if self.step.is_replayed else await self.advance_async())

    def advance(self) -> Pending | None:
        """Get as far as it can now. It blocks. None means that it has ended."""
        self.replay.admit(self.step)
        with self.step.writing:
            return self.journal.reliably(self._go_on_unless_over, self.step)

    def prepare(self) -> None:
        """Before `advance_async`, in another thread, whatever would make it start later than a step beside it."""

    async def advance_async(self) -> Pending | None:
        return await in_a_thread(self.advance)

    def finish(self) -> Any:
        """Its value, in the stored form on the first pass too. If it has none, the step has a `failure`."""
        step = self.step
        if step.recorded and step.recorded.cancelled:
            self.replay.hold(f"An earlier pass cancelled the {step.kind} {step.name!r}, and this one does not.")
        value = self.result()
        # A later pass loads its rows after this step, so this one must not go on with what it loaded before.
        for db in () if step.is_replayed else all_sessions():
            expire_unchanged(db)
        self.replay.release(step)
        return value

    def has_succeeded(self) -> bool:
        recorded = self.step.recorded
        return bool(recorded and recorded.finished_at and not (recorded.raised or recorded.error or recorded.cancelled))

    def cancel(self) -> None:
        """The workflow has cancelled it."""
        step = self.step
        recorded = step.recorded if step.is_replayed else None
        # 0.2.0 gave a position also to a step whose end the workflow never saw.
        is_older = recorded and recorded.origin and not self.replay.records.origin_of(recorded).callee
        if recorded and recorded.position and not recorded.cancelled and not is_older:
            reason = f"This pass has cancelled the {step.kind} {step.name!r}, and an earlier one saw it end."
            step.settle = lambda _: self.replay.hold(reason)
        elif not (recorded and recorded.cancelled):
            step.settle = self.when_cancelled
        step.cancelled = True
        self.replay.release(step)

    @contextmanager
    def reading(self, what: str = "value") -> Iterator[None]:
        try:
            yield
        except Unstorable as error:
            kind = "step" if self.step.kind == Kind.COMMIT else self.step.kind
            self.replay.hold(f"The recorded {what} of the {kind} {self.step.name!r} cannot be read", f"It {error}.")

    def _finish_unless(self, pending: Pending | None) -> Any:
        """Outside a sequencer, a step that has to wait suspends the run."""
        if pending is None:
            return self.finish()
        step = self.step
        beside = [each for each in self.replay.under_way.copy() if each is not step and each.kind not in WAITS]
        if other := step.inside or next(iter(beside), None):
            raise Permanent(inside_a_step(step.name, step.kind, other))
        self.replay.prepare_to_suspend([pending])
        return self.replay.suspend([pending])

    def _go_on_unless_over(self) -> Pending | None:
        return None if self.step.cancelled or self.step.has_ended else self.go_on()

    @abstractmethod
    def go_on(self) -> Pending | None:
        """It is repeated after an outage."""

    def result(self) -> Any:
        return None

    def when_cancelled(self, db: Session) -> dict[str, Any]:
        return {}
