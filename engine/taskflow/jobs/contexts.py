"""What an attempt runs inside: a context that no other attempt has touched, and the host's own."""

import decimal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context

from sqlalchemy import Connection, event
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from taskflow.base.errors import Permanent, Skip
from taskflow.database.closing import counting_the_closed
from taskflow.database.host_work import uncommitted
from taskflow.database.writes import through_its_driver
from taskflow.hosting import current_host


def fresh_context(of_the_thread: Context) -> Context:
    """A copy that shares no decimal context, since that is changed in place."""
    context = of_the_thread.copy()
    context.run(decimal.setcontext, context.run(decimal.getcontext).copy())
    return context


@contextmanager
def host_context() -> Iterator[None]:
    """The host's context, for code that must not seem to have succeeded if it leaves changes uncommitted."""
    left: set[Session | Connection] = set()
    try:
        with current_host().context(), counting_the_closed():
            try:
                yield
            except (Skip, SystemExit) as ending:  # neither is a failure, and nothing is tried again
                if isinstance(ending, Skip) or not ending.code:
                    _await_commits(left)
                raise
            _await_commits(left)
    finally:
        if left:
            for each in left:  # or a session that outlives the context would commit them with the next job's
                with suppress(SQLAlchemyError):
                    through_its_driver(each, each.rollback)
            raise Permanent(
                "It left the app's session or connection with changes that were not committed, so they were dropped. "
                "Commit them, or roll them back if they are not wanted."
            )


def _await_commits(left: set[Session | Connection]) -> None:
    """Some apps commit as their context ends."""
    for each in uncommitted(of_other_tasks=True):
        left.add(each)
        committed = "after_commit" if isinstance(each, Session) else "commit"
        event.listen(each, committed, lambda it: left.discard(it), once=True)
