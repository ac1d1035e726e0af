"""One line of Alembic migrations, with a version table of its own."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

from alembic import command, context
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import Script, ScriptDirectory
from sqlalchemy import Connection

from taskflow.base.errors import Refused
from taskflow.database import engine
from taskflow.database.schema import Instant


@dataclass(frozen=True)
class Scripts:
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
        with nullcontext(given) if given else engine().begin() as connection:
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
