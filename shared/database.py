"""Connections and transactions."""

import os
import secrets
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, func, make_url, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError
from sqlalchemy.orm import Session, SessionTransaction

from shared import clock
from shared.settings import settings

#: What a statement raises when the database is away or busy, so that trying again may work.
OUTAGES = (OperationalError, InterfaceError)

# A process has as many connections as its threads need at once, so none waits for the pool.
_POOL: dict[str, Any] = {"pool_size": 10, "max_overflow": -1, "pool_use_lifo": True, "hide_parameters": True}
_CONNECTING = {
    "client_encoding": "utf8",
    "connect_timeout": "3",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}
# Process ids repeat across containers.
_LAUNCH = secrets.token_hex(6)
_open: ContextVar[Session | None] = ContextVar("transaction", default=None)


@cache
def engine() -> Engine:
    url = make_url(settings().database_url)
    return _sqlite_engine(url) if url.get_backend_name() == "sqlite" else _postgresql_engine(url)


def on_postgresql() -> bool:
    return engine().dialect.name == "postgresql"


@contextmanager
def transaction(connection: Connection | None = None) -> Iterator[Session]:
    """Commit the block's writes together, or none of them. Inside another transaction, it is a savepoint.

    On SQLite this holds the one write lock, so keep it short, and use `reading` when nothing is written.
    """
    if outer := _open.get():
        with outer.begin_nested():
            yield outer
        return
    with Session(connection or engine(), expire_on_commit=False) as db, db.begin():
        token = _open.set(db)
        try:
            yield db
        finally:
            _open.reset(token)


def open_transaction() -> Session | None:
    """The `transaction` block that the caller is inside, if any."""
    return _open.get()


@contextmanager
def reading() -> Iterator[Session]:
    """Read what is committed, on a connection of its own, without blocking any writer."""
    # It ends with a commit, because a rollback makes psycopg drop the connection's prepared statements.
    with Session(_reader(engine()), expire_on_commit=False) as db, db.begin():
        yield db


def after_commit(db: Session, action: Callable[[], None]) -> None:
    """Call `action` once this transaction has committed, and never if it rolls back."""
    db.info.setdefault("awaiting_commit", []).append(action)


def lock(db: Session, name: str) -> None:
    """Let one transaction at a time past this point for `name`. SQLite's write lock already does."""
    if on_postgresql():
        db.execute(select(func.pg_advisory_xact_lock(func.hashtextextended(name, 0))))


def upsert(table: Table | type[Any]) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return postgresql.insert(table) if on_postgresql() else sqlite.insert(table)


def cause_of(error: BaseException) -> str:
    """A database error in one line, without its SQL."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    line = str(cause).strip().partition("\n")[0] or type(cause).__name__
    unmigrated = line.startswith("no such table") or getattr(cause, "sqlstate", None) == "42P01"
    return f"{line}. Run `taskflow migrate`." if unmigrated else line


def connection_name() -> str:
    """What PostgreSQL calls this process's connections."""
    return f"taskflow {os.getpid()} {_LAUNCH}"


@cache
def _reader(writer: Engine) -> Engine:
    return writer.execution_options(postgresql_readonly=True)


def _postgresql_engine(url: URL) -> Engine:
    created = create_engine(url.set(query=_CONNECTING | dict(url.query)), pool_pre_ping=True, **_POOL)

    @event.listens_for(created, "do_connect")
    def name_connection(_dialect: Any, _record: Any, _arguments: Any, parameters: dict[str, Any]) -> None:
        parameters["application_name"] = connection_name()

    return created


def _sqlite_engine(url: URL) -> Engine:
    Path(str(url.database)).parent.mkdir(parents=True, exist_ok=True)
    created = create_engine(url, connect_args={"timeout": 15, "isolation_level": None}, **_POOL)

    @event.listens_for(created, "connect")
    def prepare(connection: sqlite3.Connection, record: Any) -> None:
        def db_now(plus_seconds: float) -> str:
            return f"{record.info['statement_time'] + timedelta(seconds=plus_seconds):%Y-%m-%d %H:%M:%S.%f}"

        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON")
        # Only a deterministic function is used to search an index.
        connection.create_function("db_now", 1, db_now, deterministic=True)

    @event.listens_for(created, "before_cursor_execute")
    def stop_the_clock(connection: Connection, *_: Any) -> None:
        connection.info["statement_time"] = clock.now()  # as PostgreSQL's stands still for a statement

    @event.listens_for(created, "begin")
    def begin(connection: Connection) -> None:
        # A transaction that takes the write lock late fails at once when it is busy, instead of waiting.
        reads_only = connection.get_execution_options().get("postgresql_readonly")
        connection.exec_driver_sql("BEGIN" if reads_only else "BEGIN IMMEDIATE")

    return created


@event.listens_for(Session, "after_commit")
def _note_commit(db: Session) -> None:
    db.info["committed"] = not db.in_nested_transaction()


@event.listens_for(Session, "after_transaction_end")
def _act_on_commit(db: Session, ended: SessionTransaction) -> None:
    if ended.parent is None:
        actions = db.info.pop("awaiting_commit", [])
        if db.info.pop("committed", False):
            for action in actions:
                action()


def _close_idle_connections() -> None:
    if engine.cache_info().currsize:
        engine().dispose()


def _start_afresh() -> None:
    _open.set(None)
    if engine.cache_info().currsize:
        engine().dispose(close=False)


# A connection that two processes use mixes up their answers, and on SQLite their locks.
os.register_at_fork(before=_close_idle_connections, after_in_child=_start_afresh)
