"""The database records whether it is deployed, and a local or testing process refuses one that is.

The record is read as each connection is made, so nothing gets round it and no transaction pays for it.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from sqlalchemy import URL, Connection, Engine, delete, event, insert, inspect, make_url, select, update

from shared.environment.tables import environment
from shared.settings import settings
from taskflow import BadInput, Refused
from taskflow.database import Deadline

ANSWER_SECONDS = 5
#: Called with a refusal before it is raised, for processes that would take it for an outage and try on.
refusal_listeners: list[Callable[[Refused], None]] = []

_FIRST_TABLES = {"runs", "leases", "switches"}
_TELLING = str((environment.name, "alembic_version", *sorted(_FIRST_TABLES)))
_TABLES = {
    "sqlite": f"SELECT name FROM sqlite_master WHERE name IN {_TELLING}",
    "postgresql": f"SELECT relname FROM pg_class WHERE relname IN {_TELLING} AND pg_table_is_visible(oid)",
}
_FIRST_ACCOUNT = "SELECT name, email FROM users ORDER BY email LIKE 'demo%@example.com', id LIMIT 1"
_lifted: ContextVar[bool] = ContextVar("guard_lifted", default=False)
_Ask = Callable[[str], list[tuple[Any, ...]]]


class DeployedDatabase(BadInput):
    """APP_ENV and DATABASE_URL contradict each other."""


def guard(engine: Engine) -> None:
    @event.listens_for(engine, "connect")
    def connected(dbapi_connection: Any, _record: Any) -> None:
        if _lifted.get():
            return
        if settings().deployed:
            # A role that may only read must still get in, and the next connection tries again.
            with suppress(dbapi_connection.Error), _asking(engine, dbapi_connection) as ask:
                _claim(ask, engine.url)
            return
        with _asking(engine, dbapi_connection) as ask:
            objection = _objection(ask, engine.url)
        if objection:
            _refuse(objection, engine.url)


@contextmanager
def guard_lifted() -> Iterator[None]:
    """Connections made inside the block are not checked, so their pool must not outlive it."""
    token = _lifted.set(True)
    try:
        yield
    finally:
        _lifted.reset(token)


def refuse_when_deployed(what: str, *, force: bool) -> None:
    if settings().deployed and not force:
        raise Refused(f"APP_ENV is {settings().app_env}. To {what} here, add --force.")


def refuse_when_in_doubt(connection: Connection, what: str, *, force: bool) -> None:
    if not force and is_in_doubt(connection):
        raise Refused(
            f"The database {describe(connection.engine.url)} does not say whether it is deployed, so it counts as one "
            f"that holds real accounts. To {what} there, first run `taskflow db:mark-local`."
        )


def is_in_doubt(connection: Connection) -> bool:
    """A deployment of the first release may have begun with `taskflow dev`, or in the default file."""
    if not is_taskflows(tables := inspect(connection).get_table_names()):
        return False
    return environment.name not in tables or connection.scalar(select(environment.c.deployed)) is None


def record_environment(connection: Connection) -> None:
    """After a migration. Only `mark_local` ever takes a deployment's mark away."""
    if settings().deployed:
        connection.execute(update(environment).values(deployed=True))


def mark_local(connection: Connection) -> None:
    environment.create(connection, checkfirst=True)
    connection.execute(delete(environment))
    connection.execute(insert(environment).values(id=1, deployed=False))


def is_taskflows(tables: Collection[str]) -> bool:
    """Whether TaskFlow has migrated a database with these tables. Many programs have an `alembic_version`."""
    return "alembic_version" in tables and (environment.name in tables or _FIRST_TABLES.issubset(tables))


def describe(url: URL) -> str:
    return f"{url.database} on {url.host}" if url.host else str(url.database or url.username)


def _claim(ask: _Ask, url: URL) -> None:
    """A database that was migrated locally is deployed from when a deployment first uses it."""
    if environment.name in (tables := _tables(ask, url)) and not any(_marks(ask, tables)):
        marking = f"INSERT INTO {environment.name} (id, deployed) VALUES (1, true)"
        ask(f"{marking} ON CONFLICT (id) DO UPDATE SET deployed = true RETURNING id")


def _objection(ask: _Ask, url: URL) -> str | None:
    tables = _tables(ask, url)
    if marks := _marks(ask, tables):
        return "belongs to a deployment" if any(marks) else None
    if is_taskflows(tables) and not _was_made_locally(ask, url):
        return "may belong to a deployment: it does not say, and `taskflow dev` did not make it"
    return None


def _was_made_locally(ask: _Ask, url: URL) -> bool:
    """Whether a local process may connect to a database that has no mark yet, as it must to migrate it.

    The first release left none. These signs are enough to use a database, but not to erase or seed it.
    """
    if "database_url" not in settings().model_fields_set and url == make_url(settings().database_url):
        return True
    # Seeded accounts sort last, so one of them comes back only if there is no other.
    return any(
        (name, email) == ("Demo Admin", "admin@example.com") or email == "demo1@example.com"
        for name, email in ask(_FIRST_ACCOUNT)
    )


def _refuse(objection: str, url: URL) -> None:
    refusal = DeployedDatabase(
        f"APP_ENV is {settings().app_env}, but the database {describe(url)} {objection}. "
        "Correct APP_ENV or DATABASE_URL, in the environment or in .env. "
        "If it is a copy, or only ever was local, run `taskflow db:mark-local`."
    )
    for listener in refusal_listeners:
        listener(refusal)
    raise refusal


def _tables(ask: _Ask, url: URL) -> set[str]:
    return {name for (name,) in ask(_TABLES[url.get_backend_name()])}


def _marks(ask: _Ask, tables: Collection[str]) -> list[bool | None]:
    """One, or none before the migration that gives it."""
    return [mark for (mark,) in ask(f"SELECT deployed FROM {environment.name}")] if environment.name in tables else []


@contextmanager
def _asking(engine: Engine, dbapi_connection: Any) -> Iterator[_Ask]:
    """Each statement commits by itself, so that a process which freezes here holds no lock."""

    def ask(statement: str) -> list[tuple[Any, ...]]:
        with closing(dbapi_connection.cursor()) as cursor:
            cursor.execute(statement)
            return list(cursor.fetchall())

    if engine.dialect.name == "sqlite":
        yield ask  # it autocommits already, and has its own limit on waiting
        return
    dbapi_connection.autocommit = True
    try:
        with Deadline(dbapi_connection.fileno, ANSWER_SECONDS):
            yield ask
    finally:
        dbapi_connection.autocommit = False
