"""Reaching the database of the host's own engine, with connections that are TaskFlow's.

Sharing the host's pool would let a job take the last connection from the upkeep, and would change the host's own.
"""

import atexit
import os
import shutil
import sqlite3
import tempfile
import threading
from collections.abc import Callable
from contextlib import closing
from typing import Any
from weakref import WeakSet

from sqlalchemy import URL, Connection, Engine, event

from taskflow.base.errors import BadInput
from taskflow.database.connecting import allow_asking, connect_arguments, connect_like
from taskflow.database.host_work import follow_transactions
from taskflow.database.listening import listen_once
from taskflow.database.postgresql import ask, prepare_host_connections
from taskflow.database.sqlite import give_a_clock
from taskflow.hosting.urls import check_sqlite_version

_DRIVERS = ("psycopg", "psycopg2", "pysqlite")
_SESSION = "SELECT current_user || ' ' || current_setting('search_path')"


class _Begun(threading.local):
    def __init__(self) -> None:
        self.connections: WeakSet[Connection] = WeakSet()


_begun = _Begun()


def prepare_host_engine(engine: Engine, enter: Callable[[], None] | None = None) -> None:
    """`enter` sets the context variables that its listeners may need as it connects."""
    if engine.dialect.driver not in _DRIVERS:
        raise BadInput(f"TaskFlow needs SQLite, or PostgreSQL by psycopg or psycopg2, not {engine.url.drivername}.")
    if engine.dialect.name == "sqlite":
        check_sqlite_version("The app's database")
        give_a_clock(engine)
        listen_once(engine, "begin", _note_begin)
        if _is_in_memory(engine.url):
            _move_to_a_file(engine)
    follow_transactions(engine)
    prepare_host_connections(engine)
    allow_asking(engine, enter)


def open_in_this_thread() -> list[Connection]:
    """The host's SQLite connections that are in a transaction, whichever session they belong to."""
    return [each for each in _begun.connections if each.in_transaction() and not each.invalidated]


def _note_begin(connection: Connection) -> None:
    _begun.connections.add(connection)


def can_follow(engine: Engine) -> bool:
    """Whether TaskFlow can make its own connections as this engine does."""
    try:
        connect_arguments(engine)
    except BadInput:
        return False
    return True


def url_of(engine: Engine) -> URL:
    return engine.url if engine.dialect.name != "sqlite" else URL.create("sqlite", database=sqlite_path(engine))


def address_of(engine: Engine) -> object:
    """Equal for two engines that connect in the same way. None if that cannot be told."""
    if not can_follow(engine):
        return None
    if engine.dialect.name == "sqlite":
        return sqlite_path(engine)
    arguments, options = connect_arguments(engine)
    # A password may be a token that is new each time, and the context is psycopg's for one engine.
    lasting = {name: each for name, each in options.items() if name not in ("password", "context")}
    return arguments, lasting, _session_of(engine) if _has_own_listeners(engine) else None


def _has_own_listeners(engine: Engine) -> bool:
    packages = (getattr(each, "__module__", "").partition(".")[0] for each in engine.pool.dispatch.connect.listeners)
    return any(each not in ("sqlalchemy", "taskflow") for each in packages)


def _session_of(engine: Engine) -> object:
    """Only a connection shows which schema its listeners choose."""
    with closing(connect_like(engine, lambda options: options)) as connection:
        connection.commit()
        return ask(connection, _SESSION)


def sqlite_path(engine: Engine) -> str:
    return os.path.realpath(str(connect_arguments(engine)[0][0]).removeprefix("file:").partition("?")[0])


def _is_in_memory(url: URL) -> bool:
    return not url.database or ":memory:" in url.database or url.query.get("mode") == "memory"


def _move_to_a_file(engine: Engine) -> None:
    """Tests often keep their database in memory, where no second connection can reach it."""
    folder = tempfile.mkdtemp(prefix="taskflow-")
    atexit.register(_remove, folder, os.getpid())
    path = f"{folder}/memory.db"
    with closing(engine.raw_connection()) as memory, closing(sqlite3.connect(path)) as file:
        memory.backup(file)

    @event.listens_for(engine, "do_connect")
    def redirect(_dialect: Any, _record: Any, arguments: list[Any], _parameters: dict[str, Any]) -> None:
        arguments[0] = path

    engine.dispose()


def _remove(folder: str, creator: int) -> None:
    if os.getpid() == creator:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)
