"""Cursors on a connection of the host's, which the host may have told to read values in a way of its own."""

import sqlite3
import threading
from collections.abc import Callable
from datetime import date
from typing import Any

from taskflow import clock

#: Its `time` stands still for a statement, as PostgreSQL's does.
_statement = threading.local()


def _psycopg_cursor(driver: Any) -> Any:
    from psycopg import Cursor
    from psycopg.types.datetime import TimestamptzLoader

    cursor = Cursor(driver)
    cursor.adapters.register_loader("timestamptz", TimestamptzLoader)  # the host's may drop the zone
    return cursor


def _psycopg2_cursor(driver: Any) -> Any:
    from psycopg2.extensions import cursor  # type: ignore[import-untyped]

    return cursor(driver)


def _sqlite_cursor(driver: sqlite3.Connection) -> sqlite3.Cursor:
    _statement.time = clock.now()
    try:
        driver.execute("SELECT taskflow_now(NULL)").close()
    except sqlite3.OperationalError:  # it cannot be defined again while the host is reading rows
        driver.create_function("taskflow_now", 1, _now, deterministic=True)
    cursor = driver.cursor()
    cursor.row_factory = lambda _, row: tuple(str(each) if isinstance(each, date) else each for each in row)
    return cursor


def _now(plus: float | None) -> str | None:
    return None if plus is None else clock.sortable(_statement.time, plus)


CURSORS: dict[str, Callable[[Any], Any]] = {
    "psycopg": _psycopg_cursor,
    "psycopg2": _psycopg2_cursor,
    "pysqlite": _sqlite_cursor,
}
