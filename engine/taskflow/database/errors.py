"""What a database error means."""

import math
import sqlite3
import time
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError

#: What a statement raises when the database is away or busy, so that trying again may work.
OUTAGES = (OperationalError, InterfaceError)
OUTLAST_SECONDS = 120
T = TypeVar("T")
READ_ONLY = "25006"
LOCK_TIMEOUT = "55P03"
NOT_ALLOWED = "42501"

# SQLSTATEs, whole or by class: the connection, resources, an operator, the system, a standby, the schema, a right.
_OF_THE_SERVER = ("08", "53", "57", "58", READ_ONLY, "25P03", "42P01", "42703", NOT_ALLOWED)
_OF_THE_FILE = ("BUSY", "LOCKED", "FULL", "IOERR", "CANTOPEN", "READONLY", "CORRUPT", "NOMEM", "PROTOCOL")
_CONTENTION = (LOCK_TIMEOUT, "40P01", "40001")


def sqlstate(error: BaseException) -> str:
    cause = _driver_error(error)
    diagnosis = getattr(cause, "diag", cause)  # which psycopg and psycopg2 both have, and asyncpg has not
    return getattr(diagnosis, "sqlstate", None) or ""


def is_contention(error: BaseException) -> bool:
    """Whether another transaction was in the way."""
    return sqlstate(error).startswith(_CONTENTION)


def affects_every_row(error: BaseException) -> bool:
    """Whether the database is at fault, so that the same statement would fail for any other row."""
    cause = _driver_error(error)
    if isinstance(cause, sqlite3.Error):
        name = getattr(cause, "sqlite_errorname", "").removeprefix("SQLITE_")
        return name.startswith(_OF_THE_FILE) or _is_unmigrated(error)
    return state.startswith(_OF_THE_SERVER) if (state := sqlstate(error)) else isinstance(error, OUTAGES)


def cause_of(error: BaseException) -> str:
    """A database error in one line, without its SQL."""
    cause = _driver_error(error)
    line = str(cause).strip().partition("\n")[0] or type(cause).__name__
    return f"{line}. Run `taskflow migrate`." if _is_unmigrated(error) else line


def _is_unmigrated(error: BaseException) -> bool:
    return sqlstate(error) == "42P01" or str(_driver_error(error)).startswith("no such table")


def _driver_error(error: BaseException) -> BaseException:
    return (error.orig or error) if isinstance(error, DBAPIError) else error


def outlast_outage(action: Callable[[], T]) -> T:
    """For recording something that has happened, where giving up at once would have it happen again."""
    give_up, rest = math.inf, 0.005
    while True:
        try:
            return action()
        except OUTAGES:
            if time.monotonic() >= (give_up := min(give_up, time.monotonic() + OUTLAST_SECONDS)):
                raise
            time.sleep(rest := min(2 * rest, 0.5))
