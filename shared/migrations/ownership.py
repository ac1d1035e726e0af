"""Telling TaskFlow's tables from those of others in the same database, and dropping only its own."""

from collections.abc import Collection

from psycopg.errors import DependentObjectsStillExist
from sqlalchemy import Connection, inspect
from sqlalchemy.exc import DBAPIError

from shared.environment.guard import is_taskflows
from taskflow import Refused

LOCK_SECONDS = 30


def refuse_taken_names(connection: Connection, wanted: Collection[str]) -> None:
    """Before TaskFlow's first migration, a table with one of its names is someone else's."""
    inspector = inspect(connection)
    visible = inspector.get_table_names()
    if is_taskflows(visible):
        return
    # Tables are made in the first schema of the search path, but Alembic looks for its own in all of them.
    taken = set(inspector.get_table_names(inspector.default_schema_name)) & set(wanted)
    if taken := taken | ({"alembic_version"} & set(visible)):
        raise Refused(
            f"The database has tables that TaskFlow did not make, under names that it needs: {_listed(taken)}. "
            "Give TaskFlow a database of its own."
        )


def drop_tables(connection: Connection, own: Collection[str]) -> None:
    """Refuses, for the caller to roll back, if that would break someone else's foreign key or view."""
    present = set(inspect(connection).get_table_names()) & set(own)
    drop = _drop_on_sqlite if connection.dialect.name == "sqlite" else _drop_on_postgresql
    if present and (dependents := drop(connection, present)):
        raise Refused(
            f"Nothing was dropped, because something that is not TaskFlow's depends on its tables: "
            f"{_listed(dependents)}. Drop that first."
        )


def _drop_on_postgresql(connection: Connection, tables: set[str]) -> list[str]:
    connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{LOCK_SECONDS}s'")
    try:
        # In one statement they may refer to each other. Without CASCADE, nothing else may.
        connection.exec_driver_sql(f"DROP TABLE {', '.join(_quoted(connection, name) for name in sorted(tables))}")
    except DBAPIError as error:
        if not isinstance(error.orig, DependentObjectsStillExist):
            raise
        return str(error.orig.diag.message_detail).splitlines()
    return []


def _drop_on_sqlite(connection: Connection, tables: set[str]) -> list[str]:
    """SQLite would let both kinds dangle, and then take the rows that get the old ids for theirs."""
    inspector = inspect(connection)
    referring = [
        f"table {name}"
        for name in set(inspector.get_table_names()) - tables
        if any(key["referred_table"].lower() in tables for key in inspector.get_foreign_keys(name))
    ]
    views = [name for name in inspector.get_view_names() if _can_be_read(connection, name)]
    for name in tables:
        connection.exec_driver_sql(f"DROP TABLE {_quoted(connection, name)}")
    return referring + [f"view {name}" for name in views if not _can_be_read(connection, name)]


def _can_be_read(connection: Connection, view: str) -> bool:
    try:
        connection.exec_driver_sql(f"SELECT * FROM {_quoted(connection, view)} LIMIT 0").close()
    except DBAPIError:
        return False
    return True


def _quoted(connection: Connection, name: str) -> str:
    return connection.dialect.identifier_preparer.quote(name)


def _listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names))
