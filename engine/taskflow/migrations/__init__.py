"""The engine's own Alembic migrations, and bringing a database up to date."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from taskflow.base.errors import Refused
from taskflow.database import engine, lock, on_postgresql, reading, transaction
from taskflow.database.errors import is_contention
from taskflow.database.schema import PREFIX
from taskflow.database.schema import metadata as metadata
from taskflow.hosting import current_host
from taskflow.ledger import incident_tables, tables, tally_tables, workflow_tables  # noqa: F401 - they fill `metadata`
from taskflow.migrations.scripts import Scripts as Scripts
from taskflow.schedule import tables as schedule_tables  # noqa: F401

ENGINE = Scripts("taskflow:migrations", version_table=f"{PREFIX}alembic_version", label="engine ")
TRIES = 5


def include_name(name: str | None, kind: str, _parents: object) -> bool:
    """Give this to the app's own Alembic, which would otherwise want to drop the engine's tables."""
    return not (kind == "table" and name and name.startswith(PREFIX))


def migrate() -> list[str]:
    """Apply what is pending, all or nothing, and return its descriptions. Concurrent calls take turns."""
    tries_left = TRIES
    while True:
        try:
            with migrating() as connection:
                return upgrade(connection)
        except DBAPIError as error:
            tries_left -= 1
            if not (tries_left and is_contention(error)):  # a process that is still at work can deadlock with it
                raise


def upgrade(connection: Connection) -> list[str]:
    if on_postgresql() and (encoding := connection.exec_driver_sql("SHOW server_encoding").scalar()) != "UTF8":
        raise Refused(
            f"The database's encoding is {encoding}, which cannot hold every name and title. "
            "Create it with `createdb --encoding UTF8 --template template0`."
        )
    pending = _pending(connection)
    current_host().migrate(connection)
    ENGINE.upgrade(connection)
    return pending


def pending_migrations() -> list[str]:
    with reading() as db:
        return _pending(db.connection())


@contextmanager
def migrating() -> Iterator[Connection]:
    """A transaction in which no other migration runs."""
    with ExitStack() as stack:
        if not on_postgresql():
            # Two processes that switch a new file to WAL at once fail without waiting, so they queue here.
            turn = Path(f"{engine().url.database}-migrate")
            turn.touch(0o600)
            fcntl.flock(stack.enter_context(turn.open("w")), fcntl.LOCK_EX)
        connection = stack.enter_context(engine().connect())
        stack.callback(connection.invalidate)
        if not on_postgresql():
            # SQLite changes a table by copying it. Dropping the old one must not delete the rows that refer to it.
            connection.connection.cursor().execute("PRAGMA foreign_keys = OFF")
        with transaction(connection) as db:
            lock(db, "migrate")
            yield db.connection()


def _pending(connection: Connection) -> list[str]:
    return [*current_host().pending_migrations(connection), *ENGINE.pending(connection)]
