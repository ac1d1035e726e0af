"""The service's Alembic migrations. The engine applies them, before its own and in the same transaction."""

import importlib
from pathlib import Path

from sqlalchemy import Connection, MetaData, NullPool, create_engine, inspect

import shared
from shared.environment.guard import (
    is_in_doubt,
    is_taskflows,
    record_environment,
    refuse_when_deployed,
    refuse_when_in_doubt,
)
from shared.environment.tables import environment
from shared.migrations.ownership import drop_tables, refuse_taken_names
from shared.schema import metadata
from taskflow import Refused
from taskflow.database import engine
from taskflow.database.schema import PREFIX
from taskflow.migrations import ENGINE, Scripts, migrating, pending_migrations, upgrade
from taskflow.migrations import metadata as engine_metadata
from taskflow.migrations import migrate as migrate

SERVICE = Scripts("shared:migrations")


def is_behind() -> bool:
    """A database that is ahead is not: old processes go on serving while a deploy goes round."""
    try:
        return bool(pending_migrations())
    except Refused:
        return False


def upgrade_service(connection: Connection) -> None:
    SERVICE.upgrade(connection)
    record_environment(connection)


def pending_of_service(connection: Connection) -> list[str]:
    # The first migration makes the engine's tables without their prefix, and the second hands them over.
    passing = {name.removeprefix(PREFIX) for name in engine_metadata.tables}
    refuse_taken_names(connection, {*declared_schema().tables, *passing})
    return SERVICE.pending(connection)


def migrate_fresh(*, force: bool = False) -> list[str]:
    """Drop TaskFlow's tables, and build them anew. Unless APP_ENV is local or testing, it takes `force`."""
    refuse_when_deployed("drop TaskFlow's tables", force=force)
    engine().dispose()  # a connection from before the database was deployed has not met the guard
    with migrating() as connection:
        if not force and is_in_doubt(connection):
            upgrade(connection)  # which settles that, where the accounts do
        refuse_when_in_doubt(connection, "drop TaskFlow's tables", force=force)
        drop_tables(connection, _own_tables(connection))
        return upgrade(connection)


def declared_schema() -> MetaData:
    """The service's tables as the code declares them: in each `tables.py` of a package under `shared`."""
    for path in sorted(Path(shared.__file__).parent.glob("*/tables.py")):
        importlib.import_module(f"shared.{path.parent.name}.tables")
    return metadata


def _own_tables(connection: Connection) -> set[str]:
    """A name is not enough: until the migration that makes a table has run, one of that name is someone else's."""
    if not is_taskflows(inspect(connection).get_table_names()):
        return set()
    current, of_engine = SERVICE.current(connection), {ENGINE.version_table, *engine_metadata.tables}
    if current in [script.revision for script in SERVICE.newest_first()[1:]]:
        return {environment.name, *of_engine, *_tables_at(str(current))}
    return {SERVICE.version_table, *of_engine, *declared_schema().tables}


def _tables_at(revision: str) -> list[str]:
    with create_engine("sqlite://", poolclass=NullPool).begin() as scratch:
        SERVICE.upgrade(scratch, revision)
        return inspect(scratch).get_table_names()
