"""Alembic migrations, the engine's own and a host's, and bringing a database up to date."""

import fcntl
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from alembic import command, context
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import Script, ScriptDirectory
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from taskflow.base.errors import Refused
from taskflow.database import engine, lock, on_postgresql, reading, set_local, transaction
from taskflow.database.errors import is_contention
from taskflow.database.local_settings import allow
from taskflow.database.schema import PREFIX, Instant
from taskflow.database.schema import metadata as metadata
from taskflow.hosting import current_host
from taskflow.ledger import incident_tables, limit_tables, tables, tally_tables, workflow_tables  # noqa: F401 - they fill `metadata`
from taskflow.schedule import tables as schedule_tables  # noqa: F401

#: For each statement, and for the wait for another process that is migrating.
STATEMENT_SECONDS = 6 * 3600
#: For a table's lock, unless the role has a limit. Whoever uses that table waits behind the migration meanwhile.
LOCK_TIMEOUT = "10s"
RETRY_SECONDS = 60
REST_SECONDS = 0.25


@dataclass(frozen=True)
class Scripts:
    """One line of migrations, with a version table of its own."""

    #: As Alembic's `script_location`.
    location: str
    version_table: str = "alembic_version"
    #: Comes before each one's number, where they are listed.
    label: str = ""

    def upgrade(self, connection: Connection, revision: str = "head") -> None:
        command.upgrade(self._config(connection), revision)

    def begin_inside_another(self, connection: Connection) -> None:
        """Apply the first of these from within a migration of another line, since Alembic's commands do not nest."""
        first = self.newest_first()[-1]
        first.module.upgrade()
        self._context(connection).stamp(self._directory(), first.revision)

    def current(self, connection: Connection) -> str | None:
        return self._context(connection).get_current_revision()

    def newest_first(self) -> list[Script]:
        return list(self._directory().walk_revisions())

    def pending(self, connection: Connection) -> list[str]:
        current, pending = self.current(connection), list[str]()
        for script in self.newest_first():
            if script.revision == current:
                return pending
            pending.insert(0, f"{self.label}{script.revision} {script.doc}")
        if current is not None:
            raise Refused(f"The database is at migration {current}, from a newer TaskFlow. Deploy that one.")
        return pending

    def run_environment(self, **options: Any) -> None:
        """All that its `env.py` has to do."""
        given = context.config.attributes.get("connection")
        own = migrating if on_postgresql() else engine().begin
        with nullcontext(given) if given else own() as connection:
            context.configure(connection, version_table=self.version_table, render_item=_render_item, **options)
            with context.begin_transaction():
                context.run_migrations()

    def _context(self, connection: Connection) -> MigrationContext:
        return MigrationContext.configure(connection, opts={"version_table": self.version_table})

    def _directory(self) -> ScriptDirectory:
        return ScriptDirectory.from_config(self._config(None))

    def _config(self, connection: Connection | None) -> Config:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", self.location)
        return config


def _render_item(kind: str, item: Any, _context: Any) -> str | Literal[False]:
    # A migration must keep its meaning when the code changes, so it imports none of it.
    return "sa.DateTime(timezone=True)" if kind == "type" and isinstance(item, Instant) else False


ENGINE = Scripts("taskflow:migrations", version_table=f"{PREFIX}alembic_version", label="engine ")


def include_name(name: str | None, kind: str, _parents: object) -> bool:
    """Give this to the app's own Alembic, which would otherwise want to drop the engine's tables."""
    return not (kind == "table" and name and name.startswith(PREFIX))


def can_be_compared(_item: object, name: str | None, *_: object) -> bool:
    """Alembic cannot read their expressions back. On SQLite, a migration that copies `runs` must make them anew."""
    return name not in ("taskflow_runs_lines", "taskflow_runs_by_gate")


def migrate() -> list[str]:
    """Apply what is pending, all or nothing, and return its descriptions. Concurrent calls take turns."""
    give_up = math.inf
    while True:
        try:
            with migrating() as connection:
                return upgrade(connection)
        except DBAPIError as error:
            give_up = min(give_up, time.monotonic() + RETRY_SECONDS)
            # A process that is still at work can hold a table, or deadlock with it.
            if not is_contention(error) or time.monotonic() >= give_up:
                raise
        time.sleep(REST_SECONDS)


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
            if on_postgresql():
                _take_turn(db)
            yield db.connection()


def _take_turn(db: Session) -> None:
    """Of the role's limits, only that on waiting for a table holds: it protects the app from the migration."""
    of_the_role = db.connection().exec_driver_sql("SHOW lock_timeout").scalar_one()
    allow(db.connection(), STATEMENT_SECONDS)
    lock(db, "migrate")
    set_local(db.connection(), lock_timeout=LOCK_TIMEOUT if of_the_role == "0" else of_the_role)


def _pending(connection: Connection) -> list[str]:
    return [*current_host().pending_migrations(connection), *ENGINE.pending(connection)]
