"""Filling a ledger on PostgreSQL from another session, and counting the buffers that statements read."""

from contextlib import contextmanager

import psycopg
from sqlalchemy import event
from sqlalchemy.engine import Engine

from taskflow.hosting import settings
from taskflow.ledger.tables import runs

COPIED = ", ".join(each.name for each in runs.c if each.name not in ("id", "written_in"))


@contextmanager
def other_session():
    with psycopg.connect(str(settings().database_url).replace("postgresql+psycopg", "postgresql")) as connection:
        yield connection


def copy_in(connection, run_id, times=1):
    copying = f"INSERT INTO taskflow_runs ({COPIED}) SELECT {COPIED} FROM taskflow_runs, generate_series(1, {times})"
    return connection.execute(f"{copying} WHERE id = {run_id} RETURNING id").fetchone()[0]


@contextmanager
def explained():
    """How many buffers each SELECT reads, by running it once more."""
    found = []

    def explain(_connection, cursor, statement, parameters, *_):
        if statement.lstrip().startswith(("SELECT", "WITH")) and "advisory" not in statement:
            with cursor.connection.transaction(force_rollback=True):
                cursor.execute(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statement}", parameters)
                plan = cursor.fetchone()[0][0]["Plan"]
            found.append(plan["Shared Hit Blocks"] + plan["Shared Read Blocks"])

    event.listen(Engine, "before_cursor_execute", explain)
    try:
        yield found
    finally:
        event.remove(Engine, "before_cursor_execute", explain)
