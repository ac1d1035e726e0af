"""What a process tells its keeper as it starts. This runs in that process, and never in the keeper."""

import os
from typing import Any

from sqlalchemy import ClauseElement

from taskflow.database import engine, on_postgresql
from taskflow.database.host_engine import connect_arguments
from taskflow.database.postgresql import connection_name
from taskflow.ledger.claiming import RELEASE_ONE
from taskflow.ledger.leases import Lease


def keepers_orders(lease: Lease, *, may_kill: bool) -> dict[str, Any]:
    """The statements are spelled out, since a keeper loads no SQLAlchemy."""
    dialect = engine().dialect
    arguments, options = connect_arguments(engine())
    plain = {name: value for name, value in options.items() if isinstance(value, str | int | float)}
    named = {"application_name": f"{connection_name()} keeper"} if on_postgresql() else {}
    by_name = dialect if on_postgresql() else type(dialect)(paramstyle="named")  # type: ignore[call-arg]

    def spelled(statement: ClauseElement) -> tuple[str, Any]:
        compiled = statement.compile(dialect=by_name)
        return str(compiled), compiled.params

    return {
        "pid": os.getpid(),
        "may_kill": may_kill,
        "seconds": lease.seconds,
        "database": {"driver": dialect.loaded_dbapi.__name__, "arguments": arguments, "options": plain | named},
        "renew": spelled(lease.renewing()),
        "release": spelled(RELEASE_ONE),
        "end": spelled(lease.ending()),
    }
