"""The steps whose writes commit together with their record."""

import time
from functools import partial
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError, OperationalError
from sqlalchemy.orm import Session

from taskflow.base.calling import call
from taskflow.database import OUTAGES, on_postgresql, transaction
from taskflow.database.borrowed import is_lost
from taskflow.database.commit_actions import refusing_commits
from taskflow.database.transactions import writer
from taskflow.hosting import current_host
from taskflow.jobs.values.codec import Unstorable
from taskflow.jobs.workflow.calls import Call, storing
from taskflow.jobs.workflow.step import Pending
from taskflow.ledger.claims import Ending, Outcome

#: A function that loses its connection so often in a row, or again after so long, is taken for the cause.
MAX_LOSSES, LOSING_SECONDS = 20, 60


class _Cancelled(Exception):
    pass


def _is_of_the_data(error: Exception, connection: Connection) -> bool:
    if isinstance(error, DBAPIError):
        return not isinstance(error, OUTAGES)
    return isinstance(error.__cause__, connection.dialect.loaded_dbapi.IntegrityError)  # in the host's own wrapping


class Commit(Call):
    """Its function's transaction is the engine's. If that loses its connection, all of it is simply done again."""

    async def advance_async(self) -> Pending | None:
        self._watch_what_it_gets()
        return await current_host().in_a_thread(self.advance, of="commits")

    def go_on(self) -> None:
        step = self.step
        with step.writing:
            error = self.journal.reliably(lambda: None if self._is_over() else self._commit(), step)
            self.journal.lost_commits.clear()
            if error is not None:
                self.journal.reliably(partial(self.journal.read_again, step))  # it may have come after the commit
                if not step.has_ended:
                    self.failed(error)

    def when_cancelled(self, db: Session) -> dict[str, Any]:
        if self.step.has_ended and not self.step.is_replayed:
            self.replay.stop(Outcome(Ending.SUSPENDED, f"{self.step.name!r} committed just as it was cancelled."))
        return {}

    def _commit(self) -> Exception | None:
        """Returns the function's own exception, which a constraint may raise as late as the commit."""
        is_the_functions = False
        with writer().connect() as connection:
            try:
                with transaction(connection) as db:
                    if not on_postgresql():
                        db.connection()  # waiting for the write lock is no part of the function
                    is_the_functions = True
                    with self.calling(), refusing_commits(db, self.journal.owner.fail_with):
                        value = call(self.function, db, *self._arguments.args, **self._arguments.kwargs)
                        db.flush()
                    is_the_functions = False
                    if self.step.cancelled:  # its thread could not be
                        raise _Cancelled
                    self.refuse_to_lose_the_apps_changes()
                    with storing(self.step.name):
                        if changed := self.changed_argument():
                            raise Unstorable(changed)
                        self.record(value=self.stored(value))
            except _Cancelled:
                return None
            except Exception as error:
                if is_lost(connection):
                    raise self._after_a_loss(error) from error
                if is_the_functions or _is_of_the_data(error, connection):
                    return error
                raise
        return None

    def _after_a_loss(self, error: Exception) -> Exception:
        (losses := self.journal.lost_commits).append(time.monotonic())
        if len(losses) < MAX_LOSSES and losses[-1] - losses[0] < LOSING_SECONDS:
            return OperationalError(None, None, error)
        return ConnectionError(
            f"The step {self.step.name!r} has lost its connection {len(losses)} times in a row, though it could "
            "connect each time. Does it keep its transaction open for longer than the server allows?"
        )
