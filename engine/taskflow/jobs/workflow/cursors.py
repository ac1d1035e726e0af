"""Cursors."""

from typing import Any

from taskflow.database import after_commit
from taskflow.database.bounded import bounded_transaction
from taskflow.database.schema import db_now
from taskflow.hosting.keys import seal, unseal
from taskflow.jobs.values.codec import Unstorable
from taskflow.jobs.values.returned import value_type
from taskflow.jobs.workflow.calls import storing
from taskflow.jobs.workflow.replay import Replay
from taskflow.jobs.workflow.step import Step
from taskflow.ledger.steps import lock_as_owner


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
        """Inside `transaction()`, it commits with that block's writes, which then happen exactly once."""
        with self._replay:
            with storing(self._step.name):
                stored = self._type.dump(to)
            self._replay.journal.save()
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
