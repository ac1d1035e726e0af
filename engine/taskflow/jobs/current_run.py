"""What `current_run()` gives a job. The methods for steps are in `workflow/api.py`."""

from datetime import datetime
from functools import partial
from typing import NoReturn

from taskflow.base.errors import Permanent
from taskflow.database.joining import AnyAsyncSession, AnySession
from taskflow.database.schema import MAX_ID
from taskflow.jobs.attempt import Attempt, current_attempt
from taskflow.jobs.completing import Completing
from taskflow.jobs.workflow.api import Workflow


class CurrentRun(Workflow):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(partial(_refuse_steps, attempt) if attempt.is_a_batch else attempt.as_workflow)
        self._attempt = attempt
        self.id = attempt.id
        self.attempt = attempt.attempt
        #: The time that the schedule meant this run for, however late it starts.
        self.slot: datetime | None = attempt.claim.slot
        #: The run that dispatched this one.
        self.parent_id = attempt.claim.parent_id

    def __repr__(self) -> str:
        return repr(self._attempt)

    def progress(self, done: int, *, of: int | None = None) -> None:
        """Cheap enough for a loop: the latest value is saved about once a second."""
        if not (0 <= done <= MAX_ID and 0 <= (of or 0) <= MAX_ID):
            raise ValueError("Progress is counted from 0.")
        self._attempt.progress = (int(done), self._attempt.progress[1] if of is None else int(of))

    def completing(self, session: "AnySession | AnyAsyncSession | None" = None) -> Completing:
        """Commit the block's writes together with the run's finish, so that they happen exactly once.

        It commits the app's own session, or the one that is given, with all that it holds. For an `AsyncSession`,
        write `async with`.
        """
        return Completing(self._attempt, session)


def _refuse_steps(attempt: Attempt) -> NoReturn:
    attempt.fail_with(Permanent("A job that takes batches has no steps, since its next attempt may have other items."))


def current_run() -> CurrentRun:
    """The run that the calling job is executing."""
    attempt = current_attempt()
    run: CurrentRun = attempt.view or CurrentRun(attempt)
    attempt.view = run
    return run
