"""Asking a SQLAlchemy engine for a connection outside its pool, or only for what it would give its driver."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import Dialect, Engine, Pool
from sqlalchemy.exc import DBAPIError

from taskflow.base.deadlines import Deadline
from taskflow.base.errors import BadInput, Refused
from taskflow.base.redaction import redact
from taskflow.database.full_server import once_there_is_room
from taskflow.database.listening import listen_once
from taskflow.database.naming import name_for_the_host

LISTENER_SECONDS = 10
UNFOLLOWABLE = "The app's engine {}. Set TASKFLOW_DATABASE_URL to the same database."
Options = dict[str, Any]
Arguments = tuple[list[Any], Options]


class _Request(NamedTuple):
    dialect: Dialect
    #: Takes the arguments that the driver is about to get, and returns the options that it gets.
    adjust: Callable[[list[Any], Options], Options]
    deadlines: ExitStack


_request: ContextVar[_Request | None] = ContextVar("request_for_a_connection", default=None)


class _Told(Exception):
    """Its text is empty, since the pool logs it."""

    def __init__(self, arguments: Arguments) -> None:
        super().__init__()
        self.arguments = arguments


class _Connect:
    """Stands in for a dialect's `connect`, which comes after every `do_connect` listener, however late it was added."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._connect = dialect, dialect.connect
        self.enter: Callable[[], None] = lambda: None
        self.is_the_hosts = False

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if (request := _request.get()) and request.dialect is self._dialect:
            return self._connect(*arguments, **request.adjust(list(arguments), options))
        if self._dialect.driver == "asyncpg":
            at_startup = options.get("server_settings") or {}
            if name := name_for_the_host(at_startup.get("application_name")):
                options["server_settings"] = {**at_startup, "application_name": name}
        elif self._dialect.name == "postgresql" and (name := name_for_the_host(options.get("application_name"))):
            options["application_name"] = name
        if self.is_the_hosts:
            return once_there_is_room(partial(self._connect, *arguments, **options), is_async=self._dialect.is_async)
        return self._connect(*arguments, **options)


def allow_asking(engine: Engine, enter: Callable[[], None] | None = None) -> None:
    """Before other threads use it. `enter` sets the context variables that its listeners may need."""
    if not isinstance(engine.dialect.connect, _Connect):
        vars(engine.dialect)["connect"] = _Connect(engine.dialect)
        listen_once(engine.pool, "connect", _bound_listeners, insert=True)
    if enter:
        vars(engine.dialect)["connect"].enter = enter


def wait_when_full(engine: Engine) -> None:
    """For the host's engine, whose pool would pass a refusal on to the job."""
    allow_asking(engine)
    vars(engine.dialect)["connect"].is_the_hosts = True


def connect_like(engine: Engine, adjust: Callable[[Options], Options]) -> Any:
    """A connection to PostgreSQL that has been through the engine's `creator` or listeners, and is the caller's."""
    try:
        return _connect(engine, lambda _arguments, options: adjust(options))
    except (Refused, DBAPIError, engine.dialect.loaded_dbapi.Error):
        raise
    except Exception as error:  # as when the service that gives tokens is away, which is an outage like any other
        cause = redact(f"{type(error).__name__}: {error}")
        raise engine.dialect.loaded_dbapi.OperationalError(f"The app's engine could not connect. {cause}") from None


def connect_arguments(engine: Engine) -> Arguments:
    """What the engine would give its driver now. Only one that calls the driver itself has to connect for this."""
    try:
        connection = _connect(engine, _tell)
    except _Told as told:
        return told.arguments
    with closing(connection):
        if engine.dialect.name == "sqlite" or engine.dialect.is_async:
            raise BadInput(UNFOLLOWABLE.format("makes its own connections"))
        info = connection.info
        options = dict(info.dsn_parameters if engine.driver == "psycopg2" else info.get_parameters())
        if options.get("host"):
            options.pop("hostaddr", None)  # psycopg has looked it up, and it may lead elsewhere after a failover
        return [], options | ({"password": info.password} if info.password else {})


def _tell(arguments: list[Any], options: Options) -> Options:
    raise _Told((arguments, options))


def _connect(engine: Engine, adjust: Callable[[list[Any], Options], Options]) -> Any:
    def connect() -> Any:
        vars(engine.dialect)["connect"].enter()
        with ExitStack() as deadlines:
            _request.set(_Request(engine.dialect, adjust, deadlines))
            # Not a checkout, which would count against the pool, and whose listeners set up for one request.
            return Pool._create_connection(engine.pool).dbapi_connection

    allow_asking(engine)
    connection = Context().run(connect)  # so that it does not depend on who happens to need it first
    if getattr(connection, "_pool", None):  # psycopg_pool's mark. Its next borrower would get the upkeep's limits
        connection._pool.putconn(connection)
        raise BadInput(UNFOLLOWABLE.format("borrows its connections from another pool"))
    return connection


def _bound_listeners(dbapi_connection: Any, _record: Any) -> None:
    if (request := _request.get()) and request.dialect.name == "postgresql" and not request.dialect.is_async:
        request.deadlines.enter_context(Deadline(dbapi_connection.fileno, LISTENER_SECONDS))
