"""Connections to SQLite, set up to behave as PostgreSQL's do."""

import sqlite3
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event

from taskflow import clock
from taskflow.database.listening import listen_once

BUSY_SECONDS = 15
_TIME = "taskflow.statement_time"


def sqlite_engine(url: URL, deadline: float | None, **options: Any) -> Engine:
    """There is one write lock, so a service loop has nothing better to do than to wait for it, up to its deadline."""
    waiting = {"timeout": deadline or BUSY_SECONDS, "isolation_level": None}
    created = create_engine(url, connect_args=waiting, **options)
    event.listen(created, "connect", _prepare)
    event.listen(created, "begin", _begin)
    give_a_clock(created)
    return created


def give_a_clock(engine: Engine) -> None:
    """Let this engine's statements use `db_now`."""
    listen_once(engine, "before_cursor_execute", _stop_the_clock, retval=True)


def _stop_the_clock(
    connection: Connection, cursor: sqlite3.Cursor, statement: str, parameters: Any, *_: Any
) -> tuple[str, Any]:
    info = connection.info
    if _TIME not in info:
        # Only a deterministic function is used to search an index.
        cursor.connection.create_function(
            "taskflow_now",
            1,
            lambda plus: None if plus is None else clock.sortable(info[_TIME], plus),
            deterministic=True,
        )
    info[_TIME] = clock.now()  # as PostgreSQL's stands still for a statement
    return statement, parameters


def _prepare(connection: sqlite3.Connection, _record: Any) -> None:
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON")


def _begin(connection: Connection) -> None:
    options = connection.get_execution_options()
    if options.get("isolation_level") != "AUTOCOMMIT":
        # A transaction that takes the write lock late fails at once when it is busy, instead of waiting.
        connection.exec_driver_sql("BEGIN" if options.get("postgresql_readonly") else "BEGIN IMMEDIATE")
