"""The transaction that a dispatch, a signal or a run's finish belongs in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from taskflow.base.errors import BadInput, Refused
from taskflow.database.borrowed import DOOMED
from taskflow.database.commit_actions import OwnSession, log_if_dropped
from taskflow.database.errors import LOCK_TIMEOUT, sqlstate
from taskflow.database.host_work import bare_connections, has_changes, is_active, open_sessions
from taskflow.database.joining import AnySession, can_join, is_joined, joined, unflushed
from taskflow.database.local_settings import set_local
from taskflow.database.pools import has_only_the_tests_connection, on_postgresql
from taskflow.database.transactions import (
    hosts_transactions,
    in_a_transaction,
    open_transaction,
    opened,
    set_aside,
    transaction,
)
from taskflow.database.writes import connections_of, file_of, has_failed, has_written, is_a_write, took_write_lock
from taskflow.hosting import current_host
from taskflow.hosting.transactions import Transactions

#: While this key is true in the host's scope, nothing joins the host's sessions unasked.
APART = "taskflow.apart"
#: How long `at_once` waits for a row that may be locked by its own caller.
LOCK_SECONDS = 5.0
_OR_APART = "Or give at_once=True, to commit this by itself."


@contextmanager
def transaction_for(what: str, db: AnySession | None = None, *, at_once: bool = False) -> Iterator[Session]:
    """The first of: `db`, the open `transaction()`, the host's session if it has uncommitted writes, or a new one.

    Only a new one is committed here, and `at_once` asks for one. `what` begins a sentence, as "The signal 'paid'" does.
    """
    with callers_transaction(what, db, at_once=at_once) as found:
        if found is None or (found is open_transaction() and isinstance(found, OwnSession)):
            with transaction() as own:
                yield own
        elif found is open_transaction():  # a savepoint would flush it
            yield found
        else:
            with opened(found):
                yield found


@contextmanager
def callers_transaction(what: str, db: AnySession | None = None, *, at_once: bool = False) -> Iterator[Session | None]:
    """As `transaction_for`, but None stands for a new one, to a caller that can do with a single statement."""
    given = chosen_session(db, at_once=at_once)
    if given is None and not open_transaction():
        current_host().check_caller(dispatching=True)
    if at_once:
        with _apart(what) as own:
            yield own
        return
    if given is None and (theirs := hosts_transactions()):
        _refuse_what_cannot_commit(what, theirs)
        yield open_transaction()  # a new one would be inside the host's
        return
    found = given or _found_by_itself(what)
    if found is None or isinstance(found, OwnSession):
        yield found
        return
    with unflushed(found):
        yield found
    log_if_dropped(found, what)


@contextmanager
def beside_the_apps_writes(what: str) -> Iterator[None]:
    """Make the host's session the open transaction, if it has uncommitted writes."""
    if in_a_transaction() or not any(map(_is_writing, open_sessions())):
        yield
    else:
        with transaction_for(what):
            yield


def chosen_session(db: AnySession | None, *, at_once: bool) -> Session | None:
    if at_once and db is not None:
        raise BadInput("Give `db` or `at_once`, not both: one joins a transaction, and the other does not.")
    return None if db is None else joined(db)


def session_to_complete() -> Session | None:
    """For a bare `completing()`: the host's session, unless that cannot commit together with the ledger."""
    sessions = open_sessions()
    found = next(filter(has_changes, sessions), None) or current_host().open_session() or next(iter(sessions), None)
    return found if found and can_join(found) else None


def refuse_to_wait_for_the_engine(theirs: Connection, _cursor: Any, statement: str, *_: Any) -> None:
    """Before each statement on the host's SQLite engine. The lock's holder cannot end until that write has."""
    if not (isinstance(own := open_transaction(), OwnSession) and is_a_write(statement)):
        return
    if any(each is not theirs and file_of(each) == file_of(theirs) for each in connections_of(own)):
        raise Refused(
            "The app's session cannot write inside transaction() or run.commit(), which holds SQLite's one write "
            "lock. Write through the `db` that it gives."
        )


def _refuse_what_cannot_commit(what: str, theirs: Transactions) -> None:
    if other := theirs.writes_elsewhere():
        raise Refused(
            f"{what} cannot commit together with the uncommitted writes in the database {other!r}, which does not hold "
            f"TaskFlow's tables. Commit those first. {_OR_APART}"
        )
    if theirs.must_roll_back():
        raise Refused(f"{what} is too late. {DOOMED} {_OR_APART}")


def _found_by_itself(what: str) -> Session | None:
    if outer := open_transaction():
        return joined(outer)
    if (current_host().scope() or {}).get(APART):
        return None
    if any(map(has_written, bare_connections())):
        raise Refused(
            f"{what} cannot join a connection of the app's that has uncommitted writes, since only a Session tells of "
            f"its commit. Commit first, or write through a Session. {_OR_APART}"
        )
    writing = list(filter(_is_writing, open_sessions()))
    if len(writing) > 1:
        raise Refused(f"{what} could join several sessions that have uncommitted writes. Give one as `db`. {_OR_APART}")
    if writing and any(map(has_failed, connections_of(writing[0]))):
        raise Refused(
            f"{what} cannot join the app's session, whose writes can no longer commit, since a statement has failed. "
            f"Roll it back first. {_OR_APART}"
        )
    try:
        return joined(writing[0]) if writing else None
    except BadInput as error:
        raise BadInput(f"{what} joins the app's session, which has uncommitted writes. {error} {_OR_APART}") from None


def _is_writing(db: Session) -> bool:
    """Once it has SQLite's one write lock, nothing could commit beside it."""
    in_the_way = (each for each in connections_of(db) if took_write_lock(each) and each is db.connection())
    return has_changes(db) or (is_active(db) and any(in_the_way))


@contextmanager
def _apart(what: str) -> Iterator[Session | None]:
    outer, is_inside = open_transaction(), in_a_transaction()
    holds_a_connection = connections_of(outer) if outer else is_inside
    if holds_a_connection and not on_postgresql() and not has_only_the_tests_connection():
        raise Refused(
            f"{what} cannot commit at once, because the open transaction holds SQLite's one write lock. "
            "Move it before or after that block, or leave at_once out."
        )
    with set_aside():
        if not (on_postgresql() and (is_inside or any(map(is_joined, open_sessions())))):
            yield None
            return
        # PostgreSQL cannot tell that the lock's holder is waiting for this, and would let both wait for ever.
        try:
            with transaction() as own:
                set_local(own.connection(), lock_timeout=int(LOCK_SECONDS * 1000))
                yield own
        except DBAPIError as error:
            if sqlstate(error) != LOCK_TIMEOUT:
                raise
            raise Refused(
                f"{what} cannot commit at once, because its run or its key is locked, probably by the caller's own "
                "open transaction. Commit that first, or leave at_once out."
            ) from error
