"""Connections to SQLite, set up to behave as PostgreSQL's do, and to files that other users cannot read."""

import sqlite3
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event

from taskflow import clock
from taskflow.database.listening import listen_once

BUSY_SECONDS = 15
_TIME = "taskflow.statement_time"
_DEFAULT_FOLDER = Path("storage")
_SUFFIXES = ("", "-wal", "-shm", "-journal", "-migrate")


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


def _stop_the_clock(connection: Connection, _cursor: Any, statement: str, parameters: Any, *_: Any) -> tuple[str, Any]:
    info = connection.info
    if _TIME not in info:
        # Only a deterministic function is used to search an index.
        connection.connection.create_function(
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


def guard_files(engine: Engine) -> None:
    """Keep its files from the host's other users, whatever the umask is."""
    database = Path(str(engine.url.database))
    database.parent.mkdir(0o700, parents=True, exist_ok=True)
    event.listen(engine, "do_connect", lambda *_: keep_private(database))


def keep_private(database: Path) -> None:
    """Create the file if it is missing. SQLite gives those that it makes beside it the same mode."""
    real = database.resolve()
    # Never open one that exists: closing it would release this process's locks on it.
    with suppress(OSError):
        real.touch(0o600, exist_ok=False)
    files = {Path(f"{path}{suffix}") for path in (database, real) for suffix in _SUFFIXES}
    were_open = [path for path in files if _close_to_others(path)]
    folder = database.parent
    # A folder that holds anything else is not ours to close.
    with suppress(OSError):
        if folder == _DEFAULT_FOLDER.absolute() or (were_open and files.issuperset(folder.iterdir())):
            _close_to_others(folder)


def _close_to_others(path: Path) -> bool:
    """A group that may write keeps its rights: that is how processes of several users share a database."""
    with suppress(OSError):  # it is missing, or another user's
        mode = stat.S_IMODE(path.stat().st_mode)
        unwanted = stat.S_IRWXO | (0 if mode & stat.S_IWGRP else stat.S_IRWXG)
        if mode & unwanted and not mode & stat.S_ISVTX:
            path.chmod(mode & ~unwanted)
            return True
    return False
