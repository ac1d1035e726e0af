"""The keeper's one connection, on which it executes the statements that it has been given."""

import importlib
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from taskflow import clock
from taskflow.base.deadlines import Deadline


class Connection:
    def __init__(self, driver: str, arguments: list[Any], options: Mapping[str, Any], deadline: float) -> None:
        self._connect = partial(importlib.import_module(driver).connect, *arguments, **options)
        self._is_sqlite = driver.startswith("sqlite3")
        self._deadline = deadline
        self._open: Any = None

    def execute(self, sql: str, parameters: Mapping[str, Any]) -> list[Any]:
        """It commits by itself. After a failure, the next call connects anew."""
        connection, self._open = self._open or self._opened(), None
        try:
            with nullcontext() if self._is_sqlite else Deadline(connection.fileno, self._deadline):
                cursor = connection.cursor()
                cursor.execute(sql, parameters)
                rows = list(cursor.fetchall())
        except BaseException:
            connection.close()
            raise
        self._open = connection
        return rows

    def _opened(self) -> Any:
        connection = self._connect()
        if self._is_sqlite:
            connection.isolation_level = None
            connection.create_function("taskflow_now", 1, lambda plus: clock.sortable(clock.now(), plus))
        else:
            connection.autocommit = True
            if hasattr(connection, "prepare_threshold"):  # psycopg's prepared statements would not survive a pooler
                connection.prepare_threshold = None
        return connection
