"""A sync engine that connects as the app's async one does, since TaskFlow's own connections belong to threads."""

from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from typing import Any

from sqlalchemy import URL, Engine, NullPool, create_engine, event
from sqlalchemy.pool.base import _ConnectionRecord

from taskflow.base.deadlines import Deadline
from taskflow.base.errors import BadInput
from taskflow.database.async_drivers import on_a_new_loop
from taskflow.database.async_pools import keep_connections_to_their_loop
from taskflow.database.asyncpg_options import libpq_options
from taskflow.database.connecting import LISTENER_SECONDS, Arguments, Options, allow_asking, connect_arguments
from taskflow.database.host_engine import own_listeners, stood_in_for

#: All that a listener can set which decides where the ledger is, and who writes to it. The first resets the second.
_SESSION = ("session_authorization", "role", "search_path")
_ASK = "SELECT " + ", ".join(f"current_setting('{name}')" for name in _SESSION)
#: psycopg's async classes, and the adapters of one engine.
_OF_THE_APP = ("context", "cursor_factory", "row_factory")


def stand_in_for(theirs: Engine) -> Engine:
    """Given the `sync_engine` of an `AsyncEngine`, which has been through `prepare_host_engine`."""
    if found := next((ours for ours, each in stood_in_for.items() if each is theirs), None):
        return found
    if theirs.dialect.name == "sqlite":
        ours = create_engine(URL.create("sqlite", database=theirs.url.database), poolclass=NullPool)
    else:
        ours = _postgresql_engine(theirs.url)
        event.listen(
            ours, "connect", partial(_follow_listeners, theirs, cache(partial(_session_of, theirs))), insert=True
        )

    @event.listens_for(ours, "do_connect")
    def follow(_dialect: Any, _record: Any, arguments: list[Any], options: Options) -> None:
        own = {name: options[name] for name in _OF_THE_APP if name in options}
        arguments[:], given = on_a_new_loop(partial(_arguments_of, theirs))
        options.clear()
        options.update(given | own)

    allow_asking(ours)
    keep_connections_to_their_loop(theirs)
    stood_in_for[ours] = theirs
    return ours


def _postgresql_engine(url: URL) -> Engine:
    try:
        return create_engine(url.set(drivername="postgresql+psycopg", query={}), poolclass=NullPool)
    except ImportError as error:
        raise BadInput("TaskFlow's own connections need psycopg. Install taskflow-engine[asgi].") from error


def _arguments_of(theirs: Engine) -> Arguments:
    """Each call asks anew, since a password may be a token."""
    arguments, options = connect_arguments(theirs)
    if theirs.dialect.driver == "asyncpg":
        return [], libpq_options(arguments, options)
    if theirs.dialect.name == "sqlite":
        return arguments, {"uri": options.get("uri", False)}
    return arguments, {name: value for name, value in options.items() if name not in _OF_THE_APP}


def _follow_listeners(theirs: Engine, session: Callable[[], tuple[str, ...]], connection: Any, _record: Any) -> None:
    """They are written for the async driver, so they cannot be called. It sets only what is not so already."""
    if not own_listeners(theirs):
        return
    wanted = session()
    with Deadline(connection.fileno, LISTENER_SECONDS):
        for name, value in zip(_SESSION, wanted, strict=True):
            connection.execute("SELECT set_config(%s, %s, false) WHERE current_setting(%s) <> %s", [name, value] * 2)
        connection.commit()


def _session_of(theirs: Engine) -> tuple[str, ...]:
    def ask() -> tuple[str, ...]:
        # The pool would call them under a lock that belongs to the app's event loop.
        record = _ConnectionRecord(theirs.pool, connect=False)
        with closing(theirs.pool._invoke_creator(record)) as connection:
            record.dbapi_connection = connection
            for listener in own_listeners(theirs):
                listener(connection, record)
            (cursor := connection.cursor()).execute(_ASK)
            return tuple(cursor.fetchall()[0])

    return on_a_new_loop(ask)
