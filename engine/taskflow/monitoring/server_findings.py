"""Whether the database and Redis take writes. Each may answer reads and pings while it does not."""

from collections.abc import Iterator

import redis
from sqlalchemy import func, select
from sqlalchemy.exc import DBAPIError

from taskflow.database import cause_of, on_postgresql, transaction
from taskflow.database.errors import sqlstate
from taskflow.hosting import settings
from taskflow.hosting.finding import Finding
from taskflow.ledger.messages.redis_queues import redis_queues
from taskflow.ledger.probe import write_probe

DATABASE = "database"


def database_finding(error: DBAPIError) -> Finding:
    answered = bool(sqlstate(error)) and not error.connection_invalidated
    title = "The database refuses work" if answered or not on_postgresql() else "The database is unreachable"
    remedy = "Bring it back, or mend what it names. Every process reconnects, and nothing that was accepted is lost."
    return Finding(DATABASE, title, f"{title}: {cause_of(error)}", remedy)


def probe_database() -> None:
    """Raise unless the ledger takes a run, and its disk has room."""
    with transaction() as db:
        write_probe(db)
        if on_postgresql() and db.scalar(select(func.current_setting("temp_file_limit"))) != "0":
            # One row fits into a page that has room left. These do not fit into memory, and need a new file.
            db.execute(select(func.set_config("work_mem", "64kB", True)))
            db.execute(select(func.count()).select_from(func.generate_series(1, 3000)))


def database_findings() -> Iterator[Finding]:
    try:
        probe_database()
    except DBAPIError as error:
        yield database_finding(error)


def redis_findings() -> Iterator[Finding]:
    try:
        if settings().queue_connection == "redis":
            redis_queues().probe()
    except Exception as error:
        away = isinstance(error, redis.ConnectionError | redis.TimeoutError)
        title = "Redis is unreachable" if away else "Redis refuses work"
        remedy = "Bring Redis back, empty if need be, or correct its URL. Until then workers poll the database."
        yield Finding("redis", title, f"{title}: {error}", remedy)
