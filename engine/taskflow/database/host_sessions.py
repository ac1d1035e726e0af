"""The host's sessions during tests, which jobs and the ledger's own connections work beside."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Connection
from sqlalchemy.orm import Session, SessionTransaction

from taskflow.base.errors import Refused
from taskflow.database.async_drivers import on_a_new_loop
from taskflow.database.commit_actions import OwnSession
from taskflow.database.host_engine import open_in_this_thread
from taskflow.database.host_work import bare_connections, expire_unchanged, open_sessions
from taskflow.database.writes import connections_of, took_write_lock
from taskflow.hosting import current_host

_threads: WeakKeyDictionary[Session, int] = WeakKeyDictionary()
_borrowed: WeakSet[Connection] = WeakSet()


def note_begin(db: Session, _transaction: SessionTransaction, _connection: Connection) -> None:
    if not isinstance(db, OwnSession):
        _threads[db] = threading.get_ident()


def note_bind(db: Session) -> None:
    if isinstance(bind := db.get_bind(), Connection):
        _borrowed.add(bind)


def refuse_outer_transaction() -> None:
    if db := current_host().session():
        note_bind(db)
    if any(each.in_transaction() for each in _borrowed):
        raise Refused(
            "The app's session is bound to a connection with an outer transaction, whose rows `ledger` and jobs "
            "cannot see, so let this test commit for real and empty the app's tables after it."
        )


@contextmanager
def refreshing() -> Iterator[None]:
    """Have objects read what the block committed."""
    try:
        yield
    finally:
        for db, thread in list(_threads.items()):
            if thread == threading.get_ident():
                expire_unchanged(db)


def release_locks() -> None:
    """Roll back what a test left uncommitted."""
    if db := current_host().session():
        db.rollback()
    in_context = {*bare_connections()}.union(*map(connections_of, open_sessions()))
    for each in {*open_in_this_thread(), *filter(took_write_lock, in_context)}:
        roll_back = each.connection.rollback  # below SQLAlchemy, so that its owner can still end it
        on_a_new_loop(roll_back) if each.dialect.is_async else roll_back()
