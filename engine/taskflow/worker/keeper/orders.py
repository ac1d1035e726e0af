"""What a process tells its keeper as it starts. This runs in that process, and never in the keeper."""

import os
from typing import Any

from sqlalchemy import ClauseElement

from taskflow.database import engine, on_postgresql
from taskflow.ledger.claiming import RELEASE
from taskflow.ledger.leases import Lease


def keepers_orders(lease: Lease, *, may_kill: bool) -> dict[str, Any]:
    """The statements are spelled out, since a keeper loads no SQLAlchemy."""
    dialect = engine().dialect
    by_name = dialect if on_postgresql() else type(dialect)(paramstyle="named")  # type: ignore[call-arg]

    def spelled(statement: ClauseElement) -> tuple[str, Any]:
        compiled = statement.compile(dialect=by_name)
        return str(compiled), compiled.params

    return {
        "pid": os.getpid(),
        "may_kill": may_kill,
        "seconds": lease.seconds,
        "renew": spelled(lease.renewing()),
        "release": spelled(RELEASE),
        "brackets": "{}" if on_postgresql() else "[]",
        "end": spelled(lease.ending()),
    }
