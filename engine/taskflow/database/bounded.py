"""Transactions of the engine's own on a job's thread, which give up on a connection that has gone silent."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from sqlalchemy import event
from sqlalchemy.orm import Session

from taskflow.base.deadlines import Deadline
from taskflow.database.autocommit import DEADLINE_SECONDS
from taskflow.database.local_settings import set_local
from taskflow.database.pools import has_only_the_tests_connection, on_postgresql
from taskflow.database.transactions import in_a_transaction, reading, set_aside, transaction


@contextmanager
def bounded_transaction(seconds: float = 0) -> Iterator[Session]:
    """It has this much longer than a single statement. Inside the caller's transaction, it is the caller's to bound."""
    if in_a_transaction():
        with transaction() as db:
            yield db
        return
    with set_aside(), _bounded(transaction(), seconds) if _may_go_silent() else transaction() as db:
        if _may_go_silent():  # the server may never hear that this end has given up, and would keep its locks
            set_local(db.connection(), idle_in_transaction_session_timeout=int((DEADLINE_SECONDS + seconds) * 1000))
        yield db


def bounded_reading(seconds: float = 0) -> AbstractContextManager[Session]:
    return _bounded(reading(), seconds) if _may_go_silent() else reading()


def _may_go_silent() -> bool:
    return on_postgresql() and not has_only_the_tests_connection()


@contextmanager
def _bounded(block: AbstractContextManager[Session], seconds: float) -> Iterator[Session]:
    with ExitStack() as stack, block as db:
        connection: Any = db.connection().connection.dbapi_connection
        stack.enter_context(deadline := Deadline(connection.fileno, DEADLINE_SECONDS + seconds))
        # Before the connection is back in the pool, and before the actions that follow a commit.
        event.listen(db, "after_commit", lambda _: None if db.in_nested_transaction() else deadline.stop())
        yield db
