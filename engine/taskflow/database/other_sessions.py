"""Ending the transactions of other processes, which PostgreSQL knows by the name of their connections."""

from sqlalchemy import Select, column, func, select, table
from sqlalchemy.orm import Session

from taskflow.database.pools import on_postgresql
from taskflow.database.postgresql import connection_name


def end_transactions(db: Session, *, of: Select[str], sparing: Select[str]) -> None:
    """A frozen process keeps the locks of its open transactions, which would block its successor."""
    if on_postgresql():
        sessions = table("pg_stat_activity", *map(column, ("pid", "application_name", "usename", "xact_start")))
        name = sessions.c.application_name
        db.execute(
            select(func.pg_terminate_backend(sessions.c.pid)).where(
                name.in_(of),
                name.not_in(sparing),
                name != connection_name(),
                sessions.c.usename == func.current_user(),
                sessions.c.xact_start.is_not(None),
            )
        )
