"""Transactions, and the statements whose spelling depends on the database."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from sqlalchemy import ColumnElement, Connection, Engine, Table, Text, bindparam, func, select, true
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from taskflow.base.context_vars import Bound
from taskflow.base.errors import Refused
from taskflow.base.forks import ForkEndsHere
from taskflow.base.tasks import holds_up
from taskflow.database.async_drivers import is_async
from taskflow.database.chosen_pool import in_upkeep
from taskflow.database.commit_actions import BorrowedSession, OwnSession
from taskflow.database.joining import AnySession, joined, prepare_to_write
from taskflow.database.local_settings import allow_if_long
from taskflow.database.pools import borrowed, current_pool, on_postgresql
from taskflow.database.schema import LEDGER_SCHEMA
from taskflow.database.writes import connections_of
from taskflow.hosting import current_host
from taskflow.hosting.current import is_kept
from taskflow.hosting.transactions import Transactions

_open: ContextVar[Session | None] = ContextVar("transaction", default=None)
os.register_at_fork(after_in_child=lambda: _open.set(None))
_aside = ContextVar("aside", default=False)
#: The session of each `transaction` block that is open, with its thread.
_threads: dict[Session, int] = {}
os.register_at_fork(after_in_child=_threads.clear)
# Advisory locks are the whole database's, where another installation may have a schema. In the usual one the key
# depends on the name alone, so that processes of any release take turns.
_OF_THE_SCHEMA = func.coalesce(func.hashtextextended(func.nullif(LEDGER_SCHEMA, "public"), 0), 0)
_KEY = func.hashtextextended(bindparam("name", type_=Text), _OF_THE_SCHEMA)
_LOCK, _TRY_LOCK = select(func.pg_advisory_xact_lock(_KEY)), select(func.pg_try_advisory_xact_lock(_KEY))
NOT_THE_CHILDS = "A forked child cannot end its parent's transaction. Fork outside it, or call sys.exit() inside."


@contextmanager
def transaction(on: AnySession | Connection | None = None) -> Iterator[Session]:
    """Commit the block's writes together, or none of them. Inside another transaction, it is a savepoint.

    Given the app's own session, the block goes on in that session's transaction, and commits it.
    If the host has transactions of its own, as Django has, this is one of those.
    On SQLite this holds the one write lock, so keep it short, and use `reading` when nothing is written.
    """
    given = None if on is None or isinstance(on, Connection) else joined(on)
    if (outer := _open.get()) and given in (None, outer):
        savepoint = outer.transactions.atomic() if isinstance(outer, BorrowedSession) else outer.begin_nested()
        with savepoint, ForkEndsHere(NOT_THE_CHILDS):
            yield outer
    elif given:
        if not is_async(given):  # which waits for the lock without blocking the loop
            _refuse_to_wait_for_a_task()
        try:
            _take_sqlite_lock(given.connection())
            with opened(given):
                yield given
            given.commit()
        except BaseException:
            given.rollback()
            raise
    else:
        prepare_to_write()
        _refuse_to_wait_for_a_task()
        bind = on if isinstance(on, Connection) else writer()
        with _own_session(bind) as db, db.begin(), opened(db):
            if isinstance(db, BorrowedSession):
                db.connection()  # which begins the host's transaction, for what does not go through the session
            yield db


def writer() -> Engine:
    """What a new transaction is made on: the host's connection wherever the app's code may be a part of it."""
    return borrowed().atomic if hosts_transactions() else current_pool().writer


def hosts_transactions() -> Transactions | None:
    host = current_host()
    if host.transactions is None or _aside.get() or in_upkeep():
        return None
    return None if is_kept() and host.scope() is None else host.transactions  # a daemon's own work is not the app's


def _own_session(bind: Engine | Connection) -> Session:
    theirs = hosts_transactions()
    is_borrowed = theirs and bind.engine is borrowed().atomic
    db = BorrowedSession(bind, theirs) if theirs and is_borrowed else OwnSession(bind, expire_on_commit=False)
    allow_if_long(db)
    return db


@contextmanager
def opened(db: Session) -> Iterator[None]:
    """Make this the open transaction for a block, without ending it."""
    token = _open.set(db)
    try:
        _threads[db] = threading.get_ident()
        with ForkEndsHere(NOT_THE_CHILDS):
            yield
    finally:
        _threads.pop(db, None)
        _open.reset(token)


@contextmanager
def set_aside() -> Iterator[None]:
    """The block is outside whatever transaction is open, and keeps off the host's connection."""
    with Bound(_open, None), Bound(_aside, True):
        yield


def _take_sqlite_lock(connection: Connection) -> None:
    """The driver would take it only at the first write, when what the block has read may be out of date."""
    driver: Any = connection.connection.driver_connection
    if connection.dialect.name == "sqlite" and not driver.in_transaction:
        connection.exec_driver_sql("BEGIN IMMEDIATE")


def _refuse_to_wait_for_a_task() -> None:
    """To wait for SQLite's write lock would block the event loop, which its holder needs in order to free it."""
    held_up = [db for db, thread in _threads.copy().items() if holds_up(thread)]
    if any(map(connections_of, held_up)) and not on_postgresql():  # a session takes the lock with its first statement
        raise Refused(
            "Another task is awaiting inside transaction() or completing(), and holds SQLite's one write lock. "
            "Move its await out of that block."
        )


def open_transaction() -> Session | None:
    """The `transaction` block that the caller is inside, if any."""
    return _open.get()


def in_a_transaction() -> bool:
    """Whether the caller is inside a `transaction` block, or one of the host's own such as Django's `atomic`."""
    return _open.get() is not None or bool((theirs := hosts_transactions()) and theirs.is_open())


@contextmanager
def reading() -> Iterator[Session]:
    """Read what is committed, on a connection of its own, without blocking any writer."""
    current_host().check_caller()
    # It ends with a commit, because a rollback makes psycopg drop the connection's prepared statements.
    with OwnSession(current_pool().reader, expire_on_commit=False) as db:
        allow_if_long(db)
        with db.begin(), ForkEndsHere(NOT_THE_CHILDS):
            yield db


def autocommit() -> Connection:
    """Each statement commits by itself, so no lock is held while this thread waits for the GIL, or is frozen."""
    return current_pool().autocommitter.connect()


def lock(db: Session, name: str) -> None:
    """Let one transaction at a time past this point for `name`. SQLite's write lock already does."""
    if on_postgresql():
        db.connection().execute(_LOCK, {"name": name})


def try_lock(db: Session, name: str) -> bool:
    """`lock` without the wait. False means that another transaction has it."""
    return not on_postgresql() or bool(db.connection().scalar(_TRY_LOCK, {"name": name}))


def ended_if_idle_for(seconds: float) -> ColumnElement[bool]:
    """A true condition. Once it is evaluated, PostgreSQL ends the transaction if its client falls silent so long."""
    limit = func.set_config("idle_in_transaction_session_timeout", str(int(seconds * 1000)), True)
    return select(limit).scalar_subquery().is_not(None) if on_postgresql() else true()


def upsert(table: Table | type[Any]) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return postgresql.insert(table) if on_postgresql() else sqlite.insert(table)
