"""A statement that is a transaction by itself, where that is felt: a dispatch, a step, an idle worker's claim.

On PostgreSQL it goes straight to the driver, which takes one trip for three and a third of the processor time.
"""

from collections import namedtuple
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, cast

from sqlalchemy import Dialect, Engine, Row, Select, Update
from sqlalchemy.exc import DBAPIError, OperationalError
from sqlalchemy.sql.dml import ReturningInsert
from sqlalchemy.types import TypeDecorator, TypeEngine

from taskflow.base.deadlines import Deadline
from taskflow.database.commit_actions import after_commit
from taskflow.database.elastic_pool import ElasticPool
from taskflow.database.errors import READ_ONLY, sqlstate
from taskflow.database.joining import prepare_to_write
from taskflow.database.plain_cursors import CURSORS
from taskflow.database.pools import borrowed, engine, has_only_the_tests_connection
from taskflow.database.postgresql import OWN_LIMITS, silence
from taskflow.database.transactions import hosts_transactions, reading, set_aside, transaction

DEADLINE_SECONDS = 10
_CURSOR = "taskflow.cursor"
Rows = Sequence[Row[*tuple[Any, ...]]]
Statement = ReturningInsert[*tuple[Any, ...]] | Update | Select[*tuple[Any, ...]]


def execute_alone(statement: Statement, parameters: Mapping[str, Any]) -> Rows:
    """Execute and commit a statement that is built once, and that returns rows."""
    ours = engine()
    # A test's clock and a host's instruments listen for statements.
    if ours.dialect.name != "postgresql" or ours.dispatch.before_cursor_execute or has_only_the_tests_connection():
        with set_aside(), reading() if statement.is_select else transaction() as db:
            return db.connection().execute(statement, parameters).all()
    if not statement.is_select:
        prepare_to_write()
    compiled = _compile(statement, ours.dialect)
    return [compiled.row(values) for values in _execute(ours, compiled.sql, compiled.parameters(parameters))]


def execute_at_hand(statement: Statement, parameters: Mapping[str, Any], then: Callable[[Rows], None]) -> Rows:
    """On PostgreSQL: in the host's transaction if one is open, and else alone. `then` follows the commit."""
    if not ((theirs := hosts_transactions()) and theirs.is_open()):
        then(rows := execute_alone(statement, parameters))
    elif (lent := borrowed().atomic).dispatch.before_cursor_execute:
        with transaction() as db:
            after_commit(db, partial(then, rows := db.connection().execute(statement, parameters).all()))
    else:
        compiled, driver = _compile(statement, lent.dialect), lent.dialect.loaded_dbapi
        try:
            with theirs.connection() as connection, CURSORS[lent.driver](connection) as cursor:
                cursor.execute(compiled.sql, compiled.parameters(parameters))
                rows = list(map(compiled.row, cursor.fetchall()))
        except driver.Error as error:
            theirs.set_rollback()
            raise DBAPIError.instance(None, None, error, driver.Error, dialect=lent.dialect) from error
        theirs.on_commit(partial(then, rows))
    return rows


def _execute(ours: Engine, sql: str, parameters: Mapping[str, Any]) -> list[Sequence[Any]]:
    pool, deadline = cast(ElasticPool, ours.pool), None
    record = held = None
    try:
        held = (record := pool.borrow()) or ours.raw_connection()
        connection: Any = held.dbapi_connection
        limits = (info := held.info).get(OWN_LIMITS)
        if not (limits or connection.autocommit):
            connection.autocommit = True
        # A cursor keeps what it has looked up for its last statement.
        cursor = info[_CURSOR] = info.get(_CURSOR) or connection.cursor()
        with (deadline := Deadline(connection.fileno, DEADLINE_SECONDS)):
            if limits:
                cursor.execute(limits)
            cursor.execute(sql, parameters)
            rows: list[Sequence[Any]] = cursor.fetchall()
            if limits:
                connection.commit()
        return rows
    except BaseException as error:
        if held:
            held.invalidate(error)  # an interruption may have left it anywhere
        if deadline and deadline.expired:
            raise silence(DEADLINE_SECONDS) from error
        if sqlstate(error) == READ_ONLY:
            raise OperationalError(None, None, error, connection_invalidated=True) from error
        if isinstance(error, (driver := ours.dialect.loaded_dbapi).Error):
            raise DBAPIError.instance(None, None, error, driver.Error, dialect=ours.dialect) from error
        raise
    finally:
        if record:
            pool.give_back(record)
        elif held:
            held.close()


class _Compiled:
    """The drivers convert all of PostgreSQL's types, which leaves only the engine's own."""

    def __init__(self, statement: Statement, dialect: Dialect) -> None:
        compiled: Any = statement.compile(dialect=dialect)
        columns = statement.exported_columns
        self.sql = str(compiled)
        self._dialect, self._defaults = dialect, compiled.params
        self._row: Any = namedtuple("row", map(str, columns.keys()), rename=True)  # type: ignore[misc]
        self._written = _of_our_types((name, compiled.binds[name].type) for name in compiled.params)
        self._read = _of_our_types(enumerate(each.type for each in columns))

    def parameters(self, given: Mapping[str, Any]) -> dict[str, Any]:
        values: dict[str, Any] = self._defaults | given
        for name, kind in self._written:
            values[name] = kind.process_bind_param(values[name], self._dialect)
        return values

    def row(self, fetched: Sequence[Any]) -> Any:
        values = list(fetched)
        for place, kind in self._read:
            values[place] = kind.process_result_value(values[place], self._dialect)
        return self._row._make(values)


def _of_our_types(typed: Iterable[tuple[Any, TypeEngine[Any]]]) -> list[tuple[Any, TypeDecorator[Any]]]:
    return [(key, kind) for key, kind in typed if isinstance(kind, TypeDecorator)]


_compile = lru_cache(_Compiled)
