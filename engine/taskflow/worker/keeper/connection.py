"""The keeper's one connection, on which it executes the statements that it has been given."""

import importlib
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from taskflow import clock
from taskflow.base.deadlines import Deadline


class Connection:
    def __init__(self, login: Callable[[], Mapping[str, Any]], deadline: float) -> None:
        """`login` is called for each new connection."""
        self._login = login
        self._deadline = deadline
        self._open: Any = None

    def execute(self, sql: str, parameters: Mapping[str, Any]) -> list[Any]:
        """It commits by itself. After a failure, the next call connects anew."""
        connection, self._open = self._open or self._opened(), None
        rows = self._execute(connection, sql, parameters)
        self._open = connection
        return rows

    def _execute(self, connection: Any, sql: str, parameters: Mapping[str, Any]) -> list[Any]:
        try:
            # SQLite's has no socket to cut, and its own limit on waiting.
            with Deadline(connection.fileno, self._deadline) if hasattr(connection, "fileno") else nullcontext():
                cursor = connection.cursor()
                cursor.execute(sql, parameters)
                return list(cursor.fetchall())
        except BaseException:
            connection.close()
            raise

    def _opened(self) -> Any:
        login = self._login()
        connection = importlib.import_module(login["driver"]).connect(*login["arguments"], **login["options"])
        if login["driver"].startswith("sqlite3"):
            connection.isolation_level = None
            connection.create_function("taskflow_now", 1, lambda plus: clock.sortable(clock.now(), plus))
        else:
            connection.autocommit = True
            if hasattr(connection, "prepare_threshold"):  # psycopg's prepared statements would not survive a pooler
                connection.prepare_threshold = None
        for name, value in login["settings"].items():
            setting = {"name": name, "value": value}
            # Only what differs, since RDS Proxy pins a connection that sets anything.
            if self._execute(connection, "SELECT current_setting(%(name)s)", setting) != [(value,)]:
                self._execute(connection, "SELECT set_config(%(name)s, %(value)s, false)", setting)
        return connection
