"""Reaching the database of the host's own engine, with connections that are TaskFlow's.

Sharing the host's pool would let a job take the last connection from the upkeep, and would change the host's own.
"""

import atexit
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from contextlib import closing
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import URL, Connection, Engine, event

from taskflow.base.errors import BadInput
from taskflow.database.async_drivers import on_a_new_loop
from taskflow.database.connecting import allow_asking, connect_arguments, connect_like, wait_when_full
from taskflow.database.host_work import follow_transactions
from taskflow.database.listening import listen_once
from taskflow.database.postgresql import ask, prepare_host_connections
from taskflow.database.sqlite import give_a_clock
from taskflow.hosting.urls import check_sqlite_version

_DRIVERS = ("psycopg", "psycopg2", "pysqlite", "asyncpg", "aiosqlite")
_NOT_THE_APPS = ("sqlalchemy", "taskflow")
_SESSION = "SELECT current_user || ' ' || current_setting('search_path')"


class _Begun(threading.local):
    def __init__(self) -> None:
        self.connections: WeakSet[Connection] = WeakSet()


_begun = _Begun()
#: Each async engine of the app's, by the sync one that stands in for it.
stood_in_for: WeakKeyDictionary[Engine, Engine] = WeakKeyDictionary()


def prepare_host_engine(engine: Engine, enter: Callable[[], None] | None = None) -> None:
    """`enter` sets the context variables that its listeners may need as it connects."""
    if engine.dialect.driver not in _DRIVERS:
        needs = "SQLite, or PostgreSQL by psycopg, psycopg2 or asyncpg"
        raise BadInput(f"TaskFlow needs {needs}, not {engine.url.drivername}.")
    if engine.dialect.name == "sqlite":
        check_sqlite_version("The app's database")
        give_a_clock(engine)
        if _is_in_memory(engine.url):
            _move_to_a_file(engine)
    follow_transactions(engine)
    prepare_host_connections(engine)
    allow_asking(engine, enter)
    wait_when_full(engine)


def apps_engine(engine: Engine) -> Engine:
    """The one whose connections the app's sessions use, given the host's."""
    return stood_in_for.get(engine, engine)


def follow_by_thread(engine: Engine) -> None:
    """For a host whose transactions cannot go on while the thread that began them is blocked."""
    if engine.dialect.name == "sqlite":
        listen_once(engine, "begin", _note_begin)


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
    return arguments, lasting, _session_of(engine) if own_listeners(apps_engine(engine)) else None


def own_listeners(engine: Engine) -> list[Callable[..., object]]:
    """Those that the app has added for `connect`."""
    listeners = engine.pool.dispatch.connect.listeners
    return [each for each in listeners if getattr(each, "__module__", "").partition(".")[0] not in _NOT_THE_APPS]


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

    def copy() -> None:
        with closing(engine.raw_connection()) as memory, closing(memory.cursor()) as cursor:
            cursor.execute("VACUUM INTO ?", [path])
        engine.dispose()

    on_a_new_loop(copy) if engine.dialect.is_async else copy()

    @event.listens_for(engine, "do_connect")
    def redirect(_dialect: Any, _record: Any, arguments: list[Any], _parameters: dict[str, Any]) -> None:
        arguments[0] = path


def _remove(folder: str, creator: int) -> None:
    if os.getpid() == creator:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)
