"""What a local process does about the guard: meet it at start, or declare a database to be a copy."""

from contextlib import suppress
from pathlib import Path

from sqlalchemy import column, exists, inspect, select, table
from sqlalchemy.exc import DBAPIError

from shared.environment.guard import guard_lifted, is_taskflows, mark_local
from shared.settings import settings
from taskflow import Refused
from taskflow.database import engine, on_postgresql
from taskflow.database.schema import db_now


def refuse_deployed_database() -> None:
    """Connect once, so that the refusal comes before anything starts. An outage is no reason not to start."""
    if settings().deployed:
        return
    with suppress(DBAPIError, OSError):
        # A new file is left to `migrate`, whose first connection must be the only one.
        if on_postgresql() or Path(str(engine().url.database)).stat().st_size:
            engine().connect().close()


def adopt_as_local() -> None:
    if settings().deployed:
        raise Refused(f"APP_ENV is {settings().app_env}, so this process would mark the database as deployed again.")
    with guard_lifted(), engine().connect() as connection, connection.begin():
        connection.detach()  # or the pool would hand it out again, unchecked
        if not is_taskflows(tables := inspect(connection).get_table_names()):
            raise Refused("The database holds nothing of TaskFlow's. Restore the copy first.")
        # A copy of the first release's database is marked before it is migrated.
        leases = table("taskflow_leases" if "taskflow_leases" in tables else "leases", column("expires_at"))
        if connection.scalar(select(exists().where(leases.c.expires_at > db_now()))):
            raise Refused(
                "A worker or a beat is using this database, so it does not look like a copy. "
                "In a copy that was made just now, their leases run out within minutes."
            )
        mark_local(connection)
