"""How a keeper connects. Its process works that out, because a password may be a token from the app's own code."""

import threading
from typing import Any

from sqlalchemy import func, select

from taskflow.database.local_settings import known_to
from taskflow.database.naming import connection_name
from taskflow.database.pools import Pool
from taskflow.database.postgresql import is_pooled
from taskflow.database.service_loop import FailureLog
from taskflow.worker.keeper.handle import Keeper

#: A process whose job holds the GIL cannot answer, so its keeper always has a login that is no older than this.
REFRESH_LEASES = 4
STOP_SECONDS = 1
#: These decide which tables a statement means, and whether it may use them. Setting the first resets the second.
_OF_THE_APP = ("session_authorization", "role", "search_path")


def session_settings(pool: Pool) -> dict[str, object]:
    """What the app's listeners have made of a connection, which the keeper must make of its own."""
    if pool.writer.dialect.name != "postgresql":
        return {}
    with pool.autocommitter.connect() as connection:
        values = connection.execute(select(*map(func.current_setting, _OF_THE_APP))).one()
        settings: dict[str, object] = dict(zip(_OF_THE_APP, values, strict=True))
        if is_pooled(connection):  # where a session's settings would be handed on to others
            return settings
        return settings | known_to(connection.connection.dbapi_connection, {"idle_session_timeout": "0"})


def keepers_login(pool: Pool, settings: dict[str, object]) -> dict[str, Any]:
    arguments, options = pool.connect_arguments()
    plain = {name: value for name, value in options.items() if isinstance(value, str | int | float)}
    if pool.writer.dialect.name == "postgresql":
        plain["application_name"] = f"{connection_name()} keeper"
    driver = pool.writer.dialect.loaded_dbapi.__name__
    return {"driver": driver, "arguments": arguments, "options": plain, "settings": settings}


class Logins:
    """It has a thread of its own, so that a slow service for tokens holds up nothing else."""

    def __init__(self, keeper: Keeper, pool: Pool, lease_seconds: float) -> None:
        self._keeper, self._pool, self._every = keeper, pool, REFRESH_LEASES * lease_seconds
        self._settings: dict[str, object] | None = None
        self._failures = FailureLog("tell the keeper how to connect")
        self._stopped = False
        self._thread = threading.Thread(target=self._answer, name="logins", daemon=True)

    def start(self) -> None:
        """The first is told at once, since a job may take the GIL before the keeper has asked."""
        self._tell()
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._keeper.want_login()
        self._thread.join(STOP_SECONDS)

    def _answer(self) -> None:
        while not self._stopped:
            self._keeper.wait_until_login_is_wanted(self._every)
            if not self._stopped:
                self._tell()

    def _tell(self) -> None:
        try:
            if self._settings is None:
                self._settings = session_settings(self._pool)
            login = keepers_login(self._pool, self._settings)
        except Exception as error:
            self._failures.failed(error)
            return
        self._failures.succeeded()
        if not self._stopped:  # or the pipe is closed, and its number may be another file's
            self._keeper.tell(login=login)
