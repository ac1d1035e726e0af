"""What all tables are built from, so that they behave alike on PostgreSQL and SQLite."""

import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    DateTime,
    Dialect,
    Integer,
    MetaData,
    Text,
    TypeDecorator,
    bindparam,
    case,
    func,
    literal_column,
    select,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import Session
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import NullType, TypeEngine

NAMING = {
    "pk": "%(table_name)s_pkey",
    "fk": "%(table_name)s_%(column_0_N_name)s_fkey",
    "uq": "%(table_name)s_%(column_0_N_name)s_key",
    "ix": "%(table_name)s_%(column_0_N_name)s_idx",
    "ck": "%(table_name)s_%(constraint_name)s_check",
}
#: Every table and index of the engine starts with this.
PREFIX = "taskflow_"
metadata = MetaData(naming_convention=NAMING)
#: On PostgreSQL, the schema that has the engine's tables, or else the one that they would be made in.
LEDGER_SCHEMA = literal_column(
    "coalesce((SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = to_regclass('taskflow_runs')), "
    "quote_ident(current_schema()), '')",
    Text,
)

# SQLite numbers rows only in an INTEGER key, which has 64 bits there.
Id = BigInteger().with_variant(Integer(), "sqlite")
MAX_ID = 2**63 - 1


class Instant(TypeDecorator[datetime]):
    """An aware datetime, in UTC both ways."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        if value is not None and value.tzinfo is None:
            raise ValueError("A stored time must have a zone.")
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return _in_utc(value)

    def result_processor(self, dialect: Dialect, coltype: Any) -> Callable[[Any], datetime | None] | None:
        """PostgreSQL's drivers give a datetime, which then needs one call where SQLAlchemy would make three."""
        return _in_utc if dialect.name == "postgresql" else super().result_processor(dialect, coltype)


def _in_utc(value: datetime | None) -> datetime | None:
    return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


def spelled(kind: TypeEngine[Any], *, on_postgresql: str, on_sqlite: str) -> Callable[..., ColumnElement[Any]]:
    """An SQL function that each database spells in its own way. `{0}` is its first argument, of the SQL `{type}`."""

    class Spelled(FunctionElement[Any]):
        type = kind
        inherit_cache = True

    @compiles(Spelled)
    def spell(element: Spelled, compiler: SQLCompiler, **options: Any) -> str:
        spelling = on_postgresql if compiler.dialect.name == "postgresql" else on_sqlite
        arguments = list(element.clauses)
        first = arguments[0].type.compile(compiler.dialect) if "{type}" in spelling else None
        return spelling.format(*(compiler.process(each, **options) for each in arguments), type=first)

    return Spelled


_now = spelled(
    Instant(),
    on_postgresql="(statement_timestamp() + ({0}) * interval '1 second')",  # which is planned faster than make_interval
    on_sqlite="taskflow_now({0})",  # which `sqlite.py` defines on every connection that needs it
)
epoch_milliseconds = spelled(
    BigInteger(),
    on_postgresql="CAST(date_part('epoch', {0}) * 1000 AS BIGINT)",
    on_sqlite="CAST((julianday({0}) - 2440587.5) * 86400000 + 0.5 AS INTEGER)",
)
_among = spelled(
    NullType(),
    on_postgresql="({0} = ANY ((SELECT CAST({1} AS {type}[]))::{type}[]))",  # as a subquery, it is parsed once
    on_sqlite="({0} IN (SELECT value FROM json_each({1})))",
)
#: Whether a value is among those of a subquery, which is executed once, and before the statement that it is in.
found_by = spelled(NullType(), on_postgresql="({0} = ANY (ARRAY{1}))", on_sqlite="({0} IN {1})")


def db_now(plus_seconds: float | ColumnElement[Any] = 0) -> ColumnElement[datetime]:
    """The time on the database's clock: the only one that all hosts share."""
    return _now(plus_seconds)


def later(first: ColumnElement[Any], second: ColumnElement[Any]) -> ColumnElement[Any]:
    """Of two times, either of which may be NULL."""
    return case((first > second, first), else_=func.coalesce(second, first))


def earlier(first: ColumnElement[Any], second: ColumnElement[Any]) -> ColumnElement[Any]:
    return case((first < second, first), else_=func.coalesce(second, first))


def read_clock(db: Session) -> datetime:
    return db.execute(select(db_now())).scalar_one()


class _List(TypeDecorator[Sequence[Any]]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Sequence[Any] | None, dialect: Dialect) -> str:
        return array_text(value or ()) if dialect.name == "postgresql" else json.dumps(value)


def array_text(values: Sequence[Any]) -> str:
    """As PostgreSQL reads an array. Its drivers take several times as long to write one."""
    if set(map(type, values)) <= {int}:
        return "{" + json.dumps(values)[1:-1] + "}"
    quoted = ("NULL" if it is None else '"' + str(it).replace("\\", "\\\\").replace('"', '\\"') + '"' for it in values)
    return "{" + ",".join(quoted) + "}"


def as_a_list(parameter: str, listed: Sequence[Any] = ()) -> ColumnElement[Any]:
    return bindparam(parameter, listed, type_=_List())


def among(value: ColumnElement[Any], parameter: str, listed: Sequence[Any] = ()) -> ColumnElement[bool]:
    """`value IN` a list that is bound as one parameter, so that every length shares one prepared statement."""
    return _among(value, as_a_list(parameter, listed))


def unindexed(text: ColumnElement[str]) -> ColumnElement[str]:
    """Hidden from the planner, which under stale statistics would read a whole backlog through its index."""
    return text.concat(literal_column("''"))


def where(condition: ColumnElement[bool]) -> dict[str, Any]:
    """The options that make an `Index` partial on both databases."""
    return {"postgresql_where": condition, "sqlite_where": condition}
