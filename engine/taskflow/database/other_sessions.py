"""Ending the transactions of other processes, which PostgreSQL knows by the name of their connections."""

from collections.abc import Collection

from sqlalchemy import column, func, select, table
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from taskflow.database.errors import NOT_ALLOWED, sqlstate
from taskflow.database.naming import connection_name, is_of
from taskflow.database.pools import on_postgresql

_sessions = table("pg_stat_activity", *map(column, ("pid", "application_name", "usename", "xact_start")))
_IN_A_TRANSACTION = (_sessions.c.usename == func.session_user()) & _sessions.c.xact_start.is_not(None)


def end_transactions(db: Session, *, of: Collection[str], sparing: Collection[str] = ()) -> None:
    """A frozen process keeps the locks of its open transactions, which would block its successor."""
    if not on_postgresql() or not of:
        return
    living = {*sparing, connection_name()}

    def is_left_behind(name: str) -> bool:
        # A child's name begins with its parent's, and it may have a lease of its own.
        owners = [each for each in (*living, *of) if is_of(name, each)]
        return bool(owners) and max(owners, key=len) not in living

    # A session belongs to whoever logged in, and a role that they have taken on may neither see nor end it.
    try:
        with db.begin_nested() as as_the_login:
            db.connection().exec_driver_sql("SET LOCAL SESSION AUTHORIZATION DEFAULT; SET LOCAL ROLE NONE")
            found = db.execute(select(_sessions.c.pid, _sessions.c.application_name).where(_IN_A_TRANSACTION))
            for pid in [pid for pid, name in found if is_left_behind(name)]:
                db.execute(select(func.pg_terminate_backend(pid)))
            as_the_login.rollback()
    except DBAPIError as error:
        if sqlstate(error) != NOT_ALLOWED:  # without that right, the lost process's runs must still be rescued
            raise
