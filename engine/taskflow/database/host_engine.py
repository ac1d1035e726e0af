"""Reaching the database of the host's own engine, with connections that are TaskFlow's.

Sharing the host's pool would let a job take the last connection from the upkeep, and would change the host's own.
"""

import atexit
import os
import shutil
import sqlite3
import tempfile
import threading
from contextlib import closing
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from sqlalchemy import URL, Connection, Engine, event

from taskflow.base.context_vars import Bound
from taskflow.base.errors import BadInput
from taskflow.database.host_work import follow_transactions
from taskflow.database.listening import listen_once
from taskflow.database.postgresql import have_host_suit_a_pooler
from taskflow.database.sqlite import give_a_clock
from taskflow.hosting.urls import check_sqlite_version

_DRIVERS = ("psycopg", "psycopg2", "pysqlite")
_asking: ContextVar[Engine | None] = ContextVar("asking_how_it_connects", default=None)
Arguments = tuple[list[Any], dict[str, Any]]


class _Begun(threading.local):
    def __init__(self) -> None:
        self.connections: WeakSet[Connection] = WeakSet()


_begun = _Begun()


class _Told(Exception):
    pass


def prepare_host_engine(engine: Engine) -> None:
    if engine.dialect.driver not in _DRIVERS:
        raise BadInput(f"TaskFlow needs SQLite, or PostgreSQL by psycopg or psycopg2, not {engine.url.drivername}.")
    if engine.dialect.name == "sqlite":
        check_sqlite_version("The app's database")
        give_a_clock(engine)
        listen_once(engine, "begin", _note_begin)
        if _is_in_memory(engine.url):
            _move_to_a_file(engine)
    follow_transactions(engine)
    have_host_suit_a_pooler(engine)
    allow_asking(engine)


def open_in_this_thread() -> list[Connection]:
    """The host's SQLite connections that are in a transaction, whichever session they belong to."""
    return [each for each in _begun.connections if each.in_transaction() and not each.invalidated]


def _note_begin(connection: Connection) -> None:
    _begun.connections.add(connection)


def allow_asking(engine: Engine) -> None:
    """After the engine's other `do_connect` listeners, and before other threads use it."""
    listen_once(engine.dialect, "do_connect", _tell)


def connect_arguments(engine: Engine) -> Arguments:
    """What the engine would give its driver now, after all its `connect_args` and listeners. It does not connect."""
    allow_asking(engine)
    try:
        with Bound(_asking, engine):
            engine.pool.recreate().connect().invalidate()
    except _Told as told:
        return told.args
    raise BadInput("The app's engine makes its own connections. Set TASKFLOW_DATABASE_URL to the same database.")


def has_creator(engine: Engine) -> bool:
    try:
        connect_arguments(engine)
    except BadInput:
        return True
    return False


def url_of(engine: Engine) -> URL:
    return engine.url if engine.dialect.name != "sqlite" else URL.create("sqlite", database=sqlite_path(engine))


def address_of(engine: Engine) -> object:
    """Equal for two engines that connect in the same way. None if that cannot be told."""
    if has_creator(engine):
        return None
    if engine.dialect.name == "sqlite":
        return sqlite_path(engine)
    arguments, options = connect_arguments(engine)
    # A password may be a token that is new each time, and the context is psycopg's for one engine.
    return arguments, {name: each for name, each in options.items() if name not in ("password", "context")}


def connect_like(ours: Engine, theirs: Engine) -> None:
    """Asked anew for each connection, since a password may be a token that expires."""

    @event.listens_for(ours, "do_connect")
    def copy(_dialect: Any, _record: Any, _arguments: list[Any], parameters: dict[str, Any]) -> None:
        # By that name, the transactions of a frozen process are found.
        parameters.update(connect_arguments(theirs)[1], application_name=parameters["application_name"])


def sqlite_path(engine: Engine) -> str:
    return os.path.realpath(str(connect_arguments(engine)[0][0]).removeprefix("file:").partition("?")[0])


def _tell(dialect: Any, _record: Any, arguments: list[Any], parameters: dict[str, Any]) -> None:
    if (asked := _asking.get()) and asked.dialect is dialect:
        raise _Told(list(arguments), dict(parameters))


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
