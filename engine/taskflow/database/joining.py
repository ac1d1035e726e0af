"""Joining a session that is the host's, so that a run commits with the host's own changes."""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from sqlalchemy import Connection, Engine, event, text
from sqlalchemy.orm import Session, scoped_session

from taskflow.base.errors import BadInput, Refused
from taskflow.base.tasks import UNQUEUED
from taskflow.database.async_drivers import (
    must_be_awaited,
    off_the_loop,
    on_a_new_loop,
    refuse_unless_awaited,
    sync_session_of,
)
from taskflow.database.commit_actions import OwnSession
from taskflow.database.host_engine import apps_engine, open_in_this_thread
from taskflow.database.host_work import bare_connections, has_changes, is_active, open_sessions
from taskflow.database.pools import current_pool
from taskflow.database.sqlite import give_a_clock
from taskflow.database.writes import connections_of, file_of, has_failed, has_written, holds_write_lock, is_watched
from taskflow.hosting import current_host, under_test

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session

AnySession = Session | scoped_session[Any]
AnyAsyncSession: TypeAlias = "AsyncSession | async_scoped_session[Any]"

# The same table of the same running server, by whatever address, role and search path it is reached.
_WHICH_LEDGER = text(
    "SELECT extract(epoch FROM pg_postmaster_start_time())::text, current_database()::text, "
    "to_regclass('taskflow_runs')::oid::text"
)
_JOINED = "taskflow.joined"


def session_of(given: "AnySession | AnyAsyncSession") -> Session:
    db = given() if isinstance(given, scoped_session) else sync_session_of(given)
    if not isinstance(db, Session):
        raise TypeError("db must be a SQLAlchemy Session, such as `db.session` or what `transaction()` gives.")
    return db


def joined(given: AnySession) -> Session:
    """The session itself. Refuses one that cannot commit with a run."""
    if isinstance(db := session_of(given), OwnSession):
        return db
    refuse_unless_awaited(db)
    current_host().check_caller()
    _refuse_autocommit(db.connection())
    refuse_another_database(db.connection())
    if under_test.plugin and db.connection().dialect.name == "sqlite":  # where it writes through the session
        under_test.plugin.before_writing(db)
    elif under_test.plugin:
        off_the_loop(partial(under_test.plugin.before_writing, db), of=UNQUEUED)
    _refuse_another_bind(db)
    db.info[_JOINED] = db.get_transaction()
    return db


def is_joined(db: Session) -> bool:
    """Whether the engine has written in the transaction that this session of the host's is in."""
    return db.in_transaction() and db.info.get(_JOINED) is db.get_transaction()


def can_join(db: Session) -> bool:
    if must_be_awaited(db):
        return has_changes(db)  # so that it is refused, and not passed over
    if not is_active(db) or any(map(has_failed, connections_of(db))):
        return False
    try:
        _refuse_autocommit(db.connection())
        refuse_another_database(db.connection())
    except BadInput:
        return False
    return True


def unflushed(db: Session) -> AbstractContextManager[object]:
    """A flush would hide the host's new objects from its own `before_commit` listeners."""
    return nullcontext() if isinstance(db, OwnSession) else db.no_autoflush


def prepare_to_write() -> None:
    """Before a transaction of TaskFlow's own."""
    current_host().check_caller()
    _refuse_to_wait_for_the_host()
    if under_test.plugin:
        under_test.plugin.before_writing(None)


def _refuse_to_wait_for_the_host() -> None:
    """On SQLite, a transaction of TaskFlow's own would wait for a lock that its own thread holds."""
    if (engine := current_host().engine) is None or engine.dialect.name != "sqlite":
        return
    theirs = {*open_in_this_thread(), *bare_connections()}.union(*map(connections_of, open_sessions()))
    dialect = apps_engine(engine).dialect
    if any(holds_write_lock(each) for each in theirs if each.dialect is dialect):
        joining = (
            "await job.using(db=session).adispatch()" if dialect.is_async else "job.using(db=db.session).dispatch()"
        )
        raise Refused(
            "The app's open transaction holds SQLite's one write lock, so nothing else can commit before it does. "
            f"Commit it first, or join it, as in `{joining}`."
        )


def _refuse_autocommit(connection: Connection) -> None:
    commits_at_once = getattr(connection.connection.dbapi_connection, "autocommit", None) is True
    driver: Any = connection.connection.driver_connection
    if connection.dialect.name == "sqlite":  # where an app may turn the driver's BEGIN off, and send its own
        commits_at_once = (commits_at_once or driver.isolation_level is None) and not driver.in_transaction
    if commits_at_once:
        raise BadInput(
            "That session is in AUTOCOMMIT, so a rollback would not take the run back. Use a session on "
            '`engine.execution_options(isolation_level="SERIALIZABLE")` or another level.'
        )


# Not on each session as it is joined: the dispatch may come from its own listener, while that list cannot change.
@event.listens_for(Session, "after_flush")
@event.listens_for(Session, "before_commit")
def _keep_to_one_database(db: Session, *_: Any) -> None:
    """The other write may come after the dispatch."""
    if is_joined(db):
        _refuse_another_bind(db)


def _refuse_another_bind(db: Session) -> None:
    for other in () if db.twophase else connections_of(db) - {db.connection()}:
        if has_written(other) or not (is_watched(other) or other.dialect.name in ("postgresql", "sqlite")):
            raise BadInput(
                f"That session also has changes on another bind ({other.engine.url.database}), which commits apart "
                "from the run, so a failure could keep one without the other. Commit those changes first and then "
                "dispatch, or make them in the job."
            )


def refuse_another_database(theirs: Connection) -> None:
    if theirs.dialect.name == "sqlite":
        give_a_clock(theirs.engine)
    if theirs.engine in (pool := current_pool()).twins:
        return
    ours = pool.reader
    of_ours = partial(_identity_of_ours, ours)
    if theirs.dialect.name != ours.dialect.name or identity(theirs) != off_the_loop(of_ours, of=UNQUEUED):
        raise BadInput(
            f"That session is on {theirs.engine.url.database}, which is not the database that holds TaskFlow's "
            f"tables ({ours.url.database}). No worker would see its runs."
        )
    pool.twins.add(theirs.engine)


def refuse_another_engine(engine: Engine) -> None:
    """Given the host's, through a connection of the app's own."""

    def check() -> None:
        with theirs.connect() as connection:
            if theirs.dialect.is_async:
                connection.detach()  # since its loop is about to end
            refuse_another_database(connection)

    if (theirs := apps_engine(engine)) not in current_pool().twins:
        on_a_new_loop(check) if theirs.dialect.is_async else check()


def identity(connection: Connection) -> object:
    """Equal for two connections that reach the same ledger."""
    return file_of(connection) if connection.dialect.name == "sqlite" else connection.execute(_WHICH_LEDGER).one()


def _identity_of_ours(ours: Engine) -> object:
    if ours.dialect.name == "sqlite":  # a first connection would wait for the session's lock, to switch to WAL
        return os.path.realpath(str(ours.url.database))
    with ours.connect() as connection:
        return identity(connection)
