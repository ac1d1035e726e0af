"""Recording an undo."""

from taskflow.base.errors import BadInput
from taskflow.database.bounded import bounded_transaction
from taskflow.database.schema import db_now
from taskflow.jobs.workflow.actions import Action
from taskflow.jobs.workflow.parts import Part
from taskflow.jobs.workflow.replay import Replay
from taskflow.jobs.workflow.step import Step
from taskflow.ledger.undos import stored_undo


class Undo(Action):
    def __init__(self, replay: Replay, step: Step, part: Part) -> None:
        super().__init__(replay, step)
        self._request = request = part.request
        if request.delay or request.at or request.expires_at or request.expires_in:
            raise BadInput(f"The undo {step.name!r} runs when its turn comes, so it takes no delay, at or expires.")

    def go_on(self) -> None:
        undo, position = stored_undo(self._request), self.replay.place(self.step)
        with bounded_transaction() as db:
            self.journal.record(db, self.step, undo=undo, finished_at=db_now(), position=position)

    def result(self) -> None:
        return None
