"""Whether a transaction of the host's has written anything, through the ORM or in plain SQL."""

import os
import re
import sqlite3
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Connection, Dialect, Engine, RootTransaction, TextClause, event, text
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from taskflow.base.context_vars import Bound
from taskflow.database.async_drivers import Home
from taskflow.database.statements import is_a_write as is_a_write
from taskflow.database.statements import note_temporary, temporary_target

_FILE = "taskflow.file"
_IS_TEMPORARY = "SELECT 1 FROM sqlite_temp_master WHERE type = 'table' AND lower(name) = ?"
_LOCK = re.compile(r"\s*lock\b[^;]*;?\s*$", re.IGNORECASE)
_DEFINITION = re.compile(r"\s*(create|alter|drop|truncate|refresh|do|call)\b", re.IGNORECASE)
_WRITE_IN_A_WITH = re.compile(
    r"\s*with\b.*\b(insert\s+into|update\s.+\sset|delete\s+from|merge\s+into)\b", re.IGNORECASE | re.DOTALL
)
# `SELECT … FOR UPDATE` gets a transaction id too, but only a weak lock on its table. A savepoint that rolls back
# gives up its locks, except those on sequences.
_IF_LOCKED = (
    "SELECT CASE WHEN txid_current_if_assigned() IS NULL THEN false ELSE EXISTS ("
    "SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation' "
    "AND mode NOT IN ('AccessShareLock', 'RowShareLock') AND relation NOT IN (SELECT seqrelid FROM pg_sequence){}) END"
)
_LASTING = "SELECT oid FROM pg_class WHERE relpersistence <> 't' AND relnamespace <> 'pg_catalog'::regnamespace"
#: libpq's PQTRANS_INTRANS and PQTRANS_INERROR.
_IN_TRANSACTION, _FAILED = 2, 3
_PSYCOPG = ("psycopg", "psycopg2")


class _Tally:
    """The rows that one transaction has changed, less those of the savepoints that it has rolled back."""

    def __init__(self) -> None:
        self.tried_to_write = False
        #: On PostgreSQL. Rows in a temporary table are no loss, and only the server knows which those are.
        self.used_temporary = False
        #: On PostgreSQL, where LOCK TABLE takes the same locks as a change to the table's definition.
        self.locked = self.defined = False
        #: On SQLite, of the statement that is running.
        self.writes_temporary = False
        #: Whether the last statement has failed, on asyncpg, which does not tell that of a transaction.
        self.failed = False
        #: On an async driver.
        self.home: Home | None = None
        #: What the statements' text shows, for when the server cannot be asked.
        self.seems_written = False
        self.at_savepoints: list[int] = []
        self._rows = self._seen = 0
        self._sqlite: sqlite3.Connection | None = None

    def follow(self, driver: Any) -> None:
        """SQLite counts by itself, also where a cursor does not: after WITH, and with RETURNING."""
        if self._sqlite is None:
            self._sqlite, self._seen = driver, driver.total_changes

    @property
    def rows(self) -> int:
        return self._rows + (self._sqlite.total_changes - self._seen if self._sqlite else 0)

    def add(self, rows: int) -> None:
        self._rows += rows

    def question(self) -> TextClause:
        """For PostgreSQL: whether the transaction has written."""
        lasting = f" AND relation IN ({_LASTING})" if self.used_temporary else ""
        of_rows = " AND mode = 'RowExclusiveLock'" if self.locked and not self.defined else ""
        return text(_IF_LOCKED.format(lasting + of_rows))


_tallies: WeakKeyDictionary[Connection, _Tally] = WeakKeyDictionary()
_watched: WeakSet[Dialect] = WeakSet()
_asking_async_drivers = ContextVar("asking_async_drivers", default=True)


def watch_writes(engine: Engine) -> None:
    """Once, before other threads use the engine."""
    _watched.add(engine.dialect)
    event.listen(engine, "begin", _begin)
    event.listen(engine, "savepoint", _begin_savepoint)
    event.listen(engine, "release_savepoint", _release_savepoint)
    event.listen(engine, "rollback_savepoint", _roll_back_savepoint)
    event.listen(engine, "before_cursor_execute", _forget_what_has_ended)
    if engine.dialect.name == "sqlite":
        event.listen(engine, "before_cursor_execute", _before_sqlite_statement)
        event.listen(engine, "after_cursor_execute", _after_sqlite_statement)
    else:
        event.listen(engine, "after_cursor_execute", _count_rows)
    if engine.dialect.driver == "asyncpg":
        event.listen(engine, "handle_error", _note_error)


def is_watched(bind: Engine | Connection) -> bool:
    return bind.dialect in _watched  # which an engine shares with those that `execution_options` makes of it


def connections_of(db: Session) -> set[Connection]:
    """Those that it is using now. Unlike `db.connection()`, this takes none from the pool."""
    transaction = db.get_transaction()
    # SQLAlchemy has a public list only from 2.1.7 on.
    return {each[0] for each in transaction._connections.values()} if transaction else set()


def rolled_back_by_close(db: Session) -> set[Connection]:
    """Not one that was in a transaction when the session was given it."""
    transaction = db.get_transaction()
    used = transaction._connections.values() if transaction else ()
    return {each for each, begun, is_its_own, _ in used if is_its_own and isinstance(begun, RootTransaction)}


def has_written(connection: Connection) -> bool:
    """Whether it has writes that are neither committed nor rolled back."""
    if has_changed_rows(connection):
        return True
    if not can_commit(connection):
        return False
    if connection.dialect.name == "sqlite":
        return connection not in _tallies and holds_write_lock(connection)
    if connection.dialect.name == "postgresql":  # where a function or a WITH may have written
        tally = _tallies.get(connection, _Tally())
        if tally.home and not _asking_async_drivers.get():
            return False
        if tally.home and not tally.home.is_in_reach():
            return tally.seems_written or bool(tally.rows)
        with suppress(DBAPIError):  # the server may have ended a transaction that only read, and then sat idle
            return bool(through_its_driver(connection, lambda: connection.scalar(tally.question())))
    return False


def not_asking_async_drivers() -> AbstractContextManager[None]:
    return Bound(_asking_async_drivers, False)


def through_its_driver(it: Session | Connection, function: Callable[[], object]) -> object:
    """Call what uses its connections. On an async driver that takes their event loop, and is left out without it."""
    tallies = map(_tallies.get, connections_of(it) if isinstance(it, Session) else [it])
    if (home := next((each.home for each in tallies if each and each.home), None)) is None:
        return function()
    return home.call(function) if home.is_in_reach() else None


def has_changed_rows(connection: Connection) -> bool:
    """As far as that is known without asking the database."""
    tally = _tallies.get(connection)
    if tally is None or connection.closed or connection.invalidated:
        return False
    return bool(tally.rows) and ((can_commit(connection) and not tally.used_temporary) or has_failed(connection))


def took_write_lock(connection: Connection) -> bool:
    """On SQLite, a write that changed nothing has taken it too."""
    tally = _tallies.get(connection) if connection.dialect.name == "sqlite" else None
    return bool(tally and can_commit(connection) and (tally.tried_to_write or tally.rows))


def can_commit(connection: Connection) -> bool:
    """Whether the database has a transaction open for it, which has not failed."""
    if connection.closed or connection.invalidated or not connection.in_transaction():
        return False
    driver: Any = connection.connection.driver_connection
    if connection.dialect.name == "sqlite":
        return bool(driver.in_transaction)
    if connection.dialect.driver == "asyncpg":
        return bool(driver.is_in_transaction()) and not has_failed(connection)
    if connection.dialect.driver in _PSYCOPG:
        return bool(driver.info.transaction_status == _IN_TRANSACTION)
    with suppress(AttributeError, NotImplementedError):
        return not connection.dialect.detect_autocommit_setting(connection.connection.dbapi_connection)  # type: ignore[arg-type]
    return True


def has_failed(connection: Connection) -> bool:
    """Whether it takes no more statements until it is rolled back."""
    if connection.invalidated:
        return True
    if (tally := _tallies.get(connection)) and tally.failed:
        return bool(connection.connection.driver_connection.is_in_transaction())  # type: ignore[union-attr]
    driver: Any = connection.connection.driver_connection
    return connection.dialect.driver in _PSYCOPG and driver.info.transaction_status == _FAILED


def holds_write_lock(connection: Connection) -> bool:
    """On SQLite. A connection that has only read may have a transaction too."""
    if not can_commit(connection):
        return False
    if took_write_lock(connection) or not (path := file_of(connection)):  # in memory, no probe can tell
        return True
    with closing(sqlite3.connect(path, timeout=0.5)) as probe:
        try:
            probe.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
    return False


def file_of(connection: Connection) -> str:
    path: str = connection.info.get(_FILE) or _rows(connection, "PRAGMA database_list")[0][2]
    return path and os.path.realpath(path)


def _rows(connection: Connection, statement: str, *parameters: str) -> list[Any]:
    """Below SQLAlchemy, whose listeners call this."""
    with closing(connection.connection.cursor()) as cursor:
        cursor.execute(statement, parameters)
        return list(cursor.fetchall())


def _begin(connection: Connection) -> None:
    _tallies[connection] = tally = _Tally()
    tally.home = Home.here() if connection.dialect.is_async else None
    if connection.dialect.name == "sqlite" and not connection.invalidated:
        # From the start, since no event tells of what is written through the driver's own cursor.
        tally.follow(connection.connection.driver_connection)
        if tally.home:  # for those who cannot await it
            connection.info[_FILE] = file_of(connection)


def _note_error(context: ExceptionContext) -> None:
    # Only the server's have a severity. The driver refuses a bad parameter before it sends anything.
    is_the_servers = getattr(context.original_exception.__cause__, "severity", None)
    if is_the_servers and context.connection and (tally := _living_tally(context.connection)):
        tally.failed = True


def _forget_what_has_ended(connection: Connection, *_: Any) -> None:
    """No event tells of a COMMIT in plain SQL, or of the driver's own."""
    tally = _living_tally(connection)
    if tally and tally.rows and not (can_commit(connection) or has_failed(connection)):
        _begin(connection)


def _before_sqlite_statement(connection: Connection, _cursor: Any, statement: str, *_: Any) -> None:
    if tally := _tallies.get(connection):
        tally.follow(connection.connection.driver_connection)
        name = temporary_target(connection, statement)
        tally.writes_temporary = bool(name and _rows(connection, _IS_TEMPORARY, name))
        tally.tried_to_write = tally.tried_to_write or (is_a_write(statement) and not tally.writes_temporary)


def _after_sqlite_statement(connection: Connection, cursor: sqlite3.Cursor, statement: str, *_: Any) -> None:
    if (tally := _tallies.get(connection)) and tally.writes_temporary:
        tally.add(-max(cursor.rowcount, 0))
    elif not is_a_write(statement):
        note_temporary(connection, statement)


def _count_rows(connection: Connection, cursor: Any, statement: str, *_: Any) -> None:
    if (tally := _tallies.get(connection)) is None:
        return
    tally.failed = False  # only a rollback succeeds after that
    if is_a_write(statement):
        tally.add(abs(cursor.rowcount))  # -1 stands for some
        tally.used_temporary |= bool(temporary_target(connection, statement))
    else:
        tally.used_temporary |= note_temporary(connection, statement)
        tally.locked |= bool(_LOCK.match(statement))
        tally.defined |= bool(_DEFINITION.match(statement))
        tally.seems_written |= bool(tally.home and (tally.defined or _WRITE_IN_A_WITH.match(statement)))


def _begin_savepoint(connection: Connection, *_: Any) -> None:
    if tally := _living_tally(connection):
        tally.at_savepoints.append(tally.rows)


def _release_savepoint(connection: Connection, *_: Any) -> None:
    if tally := _living_tally(connection):
        del tally.at_savepoints[-1:]


def _roll_back_savepoint(connection: Connection, *_: Any) -> None:
    if (tally := _living_tally(connection)) and tally.at_savepoints:
        tally.add(tally.at_savepoints.pop() - tally.rows)


def _living_tally(connection: Connection) -> _Tally | None:
    return None if connection.invalidated else _tallies.get(connection)
