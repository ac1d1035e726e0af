"""Connections to PostgreSQL, which behave the same whatever the server's defaults are.

They may lead to a pooler, such as PgBouncer, where each transaction may get another server session.
"""

import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache, partial
from typing import Any, NamedTuple

from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import InvalidatePoolError, OperationalError

from taskflow.base.deadlines import Deadline
from taskflow.base.descriptors import readable
from taskflow.database.connecting import Options, connect_like
from taskflow.database.errors import READ_ONLY, sqlstate
from taskflow.database.listening import listen_once
from taskflow.database.local_settings import known_to, setting_statement
from taskflow.database.naming import connection_name, name_for_the_host
from taskflow.hosting.current import is_kept

PING_SECONDS = 5
TRUSTED_SECONDS = 0.25
#: A server is no likelier to close a connection in this time than during the next statement.
_MOMENT = 0.001
_USED_AT = "taskflow.used_at"
#: Where the `info` of a service loop's connection to a pooler has the statement that each transaction must begin with.
OWN_LIMITS = "taskflow.own_limits"
#: Long enough for a lock that is about to be released, and too short to hold up any other work.
LOCK_MILLISECONDS = 100
_CONNECTING = {
    "client_encoding": "utf8",
    "connect_timeout": "3",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
    "target_session_attrs": "read-write",
}
# Planning a statement can take longer than running it. A plan that is kept, and was made while a table was small,
# must still use its indexes when a backlog has come.
_PLANNED_ONCE = {"plan_cache_mode": "force_generic_plan", "enable_seqscan": "off", "enable_bitmapscan": "off"}
_PLANNED_AS_USUAL = dict.fromkeys(_PLANNED_ONCE)
_BACKEND_PID = "SELECT pg_backend_pid()"
#: Where a connection's `info` says whether it leads to a pooler.
POOLED = "taskflow.pooled"
_NAMED_BY = "taskflow.named_by"
#: Where it has the `Limits` that were last set on it.
LIMITS = "taskflow.limits"


class Limits(NamedTuple):
    seconds: float
    settings: dict[str, object]


def postgresql_engine(
    url: URL, limits: Callable[[], Limits] | None, *, like: Engine | None = None, **options: Any
) -> Engine:
    """Each of its connections is made by the engine that it is `like`, if there is one.

    `limits` gives those of whoever is taking a connection.
    """
    if like:
        options["creator"] = partial(connect_like, like, with_our_options)
    if url.get_driver_name() == "psycopg2":  # which would make a trip for each row. psycopg pipelines them
        options |= {"executemany_mode": "values_plus_batch", "executemany_batch_page_size": 500}
    created = create_engine(
        url.set(query=_CONNECTING | dict(url.query)),
        # The ledger's guarded statements must see what has been committed since their transaction began.
        isolation_level="READ COMMITTED",
        **options,
    )
    event.listen(created, "do_connect", _name)
    event.listen(created, "handle_error", _report_standby)
    if limits:
        _limit(created, limits)  # a service loop tries again by itself, so its connection is not tested
    else:
        event.listen(created, "checkout", _test)
        event.listen(created, "checkin", note_use)
    event.listen(created, "connect", _prepare, insert=True)  # last, so that it is called first
    return created


def with_our_options(options: Options) -> Options:
    return _CONNECTING | options | {"application_name": connection_name()}


def is_pooled(connection: Connection) -> bool:
    return bool(connection.info[POOLED])


def _name(_dialect: Any, _record: Any, _arguments: Any, parameters: Options) -> None:
    parameters["application_name"] = connection_name()


def _prepare(dbapi_connection: Any, record: Any) -> None:
    """It sets only what is not so already, since RDS Proxy pins a connection that sets anything."""
    with Deadline(dbapi_connection.fileno, PING_SECONDS):
        dbapi_connection.commit()  # what the app's listeners have set, which the first rollback would undo
    if getattr(dbapi_connection, "prepare_threshold", None) == 0:
        dbapi_connection.prepare_threshold = 1  # by when psycopg has seen that several SETs cannot be prepared as one
    _suit_a_pooler(dbapi_connection, record, ask(dbapi_connection, _BACKEND_PID))
    # The driver can read no other spelling of times. A `creator` has not been given the name and the encoding.
    wanted = {"DateStyle": "ISO", "client_encoding": "UTF8", "application_name": connection_name()}
    if not record.info[POOLED]:  # PgBouncer keeps the others for each client, but would hand this one on
        wanted["IntervalStyle"] = "postgres"
    reported = dbapi_connection.info.parameter_status
    if others := {name: value for name, value in wanted.items() if (reported(name) or "").split(",")[0] != value}:
        ask(dbapi_connection, setting_statement(others, local=False))


def _suit_a_pooler(dbapi_connection: Any, record: Any, backend_pid: int) -> None:
    """A pooler gives itself away by making up the process id that it greets a client with."""
    record.info[POOLED] = backend_pid != dbapi_connection.info.backend_pid
    if record.info[POOLED] and hasattr(dbapi_connection, "prepare_threshold"):  # psycopg2 prepares nothing
        dbapi_connection.prepare_threshold = None  # the next session would not know the statement


def prepare_host_connections(engine: Engine) -> None:
    """Dispatches and jobs use the host's own connections. Some may be open already, so each is seen as it is taken."""
    if engine.dialect.name == "postgresql" and not engine.dialect.is_async:  # whose are all made on the worker's loop
        listen_once(engine.pool, "checkout", _rename)
    if engine.dialect.driver == "psycopg":
        listen_once(engine.pool, "checkout", _ask_once)


def _rename(dbapi_connection: Any, record: Any, _proxy: Any) -> None:
    if not is_kept() or record.info.get(_NAMED_BY) == connection_name():
        return
    # If it is broken, the host's own statement is the one to say so.
    with suppress(dbapi_connection.Error), Deadline(dbapi_connection.fileno, PING_SECONDS):
        if name := name_for_the_host(dbapi_connection.info.parameter_status("application_name")):
            with dbapi_connection.cursor() as cursor:
                cursor.execute("SELECT set_config('application_name', %s, false)", [name])
            dbapi_connection.commit()
        record.info[_NAMED_BY] = connection_name()


def _ask_once(dbapi_connection: Any, record: Any, _proxy: Any) -> None:
    driver = record.driver_connection
    if POOLED not in record.info and driver.prepare_threshold is not None:
        # If it is broken, the host's own statement is the one to say so.
        with suppress(driver.Error), closing(dbapi_connection.cursor()) as cursor:
            was_idle = not driver.info.transaction_status
            cursor.execute(_BACKEND_PID)
            _suit_a_pooler(driver, record, cursor.fetchone()[0])
            if was_idle:
                dbapi_connection.commit()


def is_trusted(record: Any) -> bool:
    """Whether it was just in use, and needs no test by a caller that has a deadline of its own."""
    if (idle := time.monotonic() - record.info.get(_USED_AT, -math.inf)) >= TRUSTED_SECONDS:
        return False
    return idle < _MOMENT or not readable([record.dbapi_connection.fileno()], 0)  # a server speaks as it closes one


def note_use(_dbapi_connection: Any, record: Any) -> None:
    record.info[_USED_AT] = time.monotonic()


def _test(dbapi_connection: Any, record: Any, _proxy: Any) -> None:
    if _USED_AT in record.info and not _is_usable(dbapi_connection):
        raise InvalidatePoolError("A connection in the pool was found broken.")


def _is_usable(dbapi_connection: Any) -> bool:
    """Whether it answers, and still leads to a server that takes writes."""
    try:
        return bool(ask(dbapi_connection, "SHOW transaction_read_only") == "off")
    except dbapi_connection.Error:
        return False


def ask(dbapi_connection: Any, statement: str, seconds: float = PING_SECONDS) -> Any:
    """Its first value, if it returns any. It commits by itself."""
    dbapi_connection.autocommit = True
    with Deadline(dbapi_connection.fileno, seconds), dbapi_connection.cursor() as cursor:
        cursor.execute(statement)
        answer = cursor.fetchone()[0] if cursor.description else None
    dbapi_connection.autocommit = False
    return answer


def silence(seconds: float) -> OperationalError:
    cause = TimeoutError(f"the database did not answer for {seconds:g} s")
    return OperationalError(None, None, cause, connection_invalidated=True)


def _report_standby(context: ExceptionContext) -> Exception | None:
    """A server that stops taking writes is an outage, and its connections are of no more use."""
    error, used = context.original_exception, context.connection
    if sqlstate(error) == READ_ONLY and used and not used.get_execution_options().get("postgresql_readonly"):
        context.is_disconnect = True
        return OperationalError(None, None, error, connection_invalidated=True)
    return None


@cache
def limits_for(seconds: float, plan_once: bool) -> Limits:
    """Both ends give up: this one on a silent server, and the server on a silent client, whose locks it frees."""
    settings = {
        "lock_timeout": LOCK_MILLISECONDS,
        "statement_timeout": int(seconds * 1000),
        "idle_in_transaction_session_timeout": int(seconds * 1500),
        "transaction_timeout": 0,  # the role's, which is meant for the app
        # Over a backlog, the planner would compile a sweep's query for far longer than it takes to run.
        "jit": "off",
    }
    return Limits(seconds, settings | (_PLANNED_ONCE if plan_once else _PLANNED_AS_USUAL))


def _limit(engine: Engine, wanted: Callable[[], Limits]) -> None:
    def apply(dbapi_connection: Any, record: Any) -> None:
        if record.info.get(LIMITS) is not (limits := wanted()):
            # A pooler would hand a session's settings on to others, so there each transaction pays a trip for its own.
            if record.info[POOLED]:
                record.info[OWN_LIMITS] = setting_statement(known_to(dbapi_connection, limits.settings), local=True)
            else:
                for_good = known_to(dbapi_connection, limits.settings | {"idle_session_timeout": 0})
                ask(dbapi_connection, setting_statement(for_good, local=False), min(limits.seconds + 1, PING_SECONDS))
            record.info[LIMITS] = limits
            record.info["deadline"] = Deadline(dbapi_connection.fileno, limits.seconds + 1)

    @event.listens_for(engine, "connect", insert=True)
    def connected(dbapi_connection: Any, record: Any) -> None:
        if getattr(dbapi_connection, "prepare_threshold", None):
            dbapi_connection.prepare_threshold = 1  # each use until then is planned anew
        apply(dbapi_connection, record)
        record.info["deadline"].start()

    @event.listens_for(engine, "checkout")
    def taken(dbapi_connection: Any, record: Any, _proxy: Any) -> None:
        record.info["deadline"].stop()
        apply(dbapi_connection, record)

    @event.listens_for(engine, "before_execute")
    def executing(connection: Connection, *_: Any) -> None:
        connection.info["deadline"].start()

    @event.listens_for(engine, "checkin")
    @event.listens_for(engine, "close")
    def returned(_dbapi_connection: Any, record: Any) -> None:
        if deadline := record.info.get("deadline"):
            deadline.stop()

    @event.listens_for(engine, "begin")
    def begun(connection: Connection) -> None:
        connection.info["deadline"].start()
        if connection.info[POOLED] and connection.get_execution_options().get("isolation_level") != "AUTOCOMMIT":
            connection.exec_driver_sql(connection.info[OWN_LIMITS])

    @event.listens_for(engine, "handle_error")
    def name_the_silence(context: ExceptionContext) -> Exception | None:
        # The others may be sound, and a full server would not give them back.
        context.invalidate_pool_on_disconnect = False
        connection = context.connection
        if connection and not connection.invalidated and connection.info["deadline"].expired:
            return silence(connection.info[LIMITS].seconds)
        return None
