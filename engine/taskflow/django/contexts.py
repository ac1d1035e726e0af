"""What a job runs inside, so that it uses the ORM as a view does."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext
from django.core.cache import close_caches
from django.db import Error, connections

from taskflow.base.context_vars import Bound
from taskflow.base.errors import Permanent, Skip
from taskflow.database.full_server import once_there_is_room
from taskflow.django.connections import ledger_alias
from taskflow.django.transactions import committing_in_a_test, in_the_drivers_transaction, is_open, of_the_test
from taskflow.hosting.current import is_kept

#: For the ORM's last call of an async job, which a cancel does not stop.
CLOSING_SECONDS = 3
#: How long a job's thread keeps a connection that it has in place of one from Django's pool.
KEEPING_SECONDS = 600
scope: ContextVar[dict[str, Any] | None] = ContextVar("django_scope", default=None)


@contextmanager
def as_a_request(*, under_test: bool) -> Iterator[None]:
    if scope.get() is not None:
        yield
        return
    with Bound(scope, {}), ExitStack() as stack:
        shared = stack.enter_context(_sharing_the_tests_connections()) if under_test else []
        with _own_thread_for_the_orm(shared), _fresh_connections():
            yield


@contextmanager
def _fresh_connections() -> Iterator[None]:
    """Outside a daemon, those that are open already are the caller's, which may be reading rows from them."""
    if is_kept():
        _keep_out_of_pools()
        for alias in connections:
            backend: Any = type(connections[alias])
            _wait_when_full(backend)
    in_transactions = [each for each in _opened() if each.in_atomic_block or is_open(each)]
    callers = in_transactions if is_kept() else _opened()
    for each in _opened(besides=callers):
        each.queries_log.clear()
        each.close_if_unusable_or_obsolete()
        each.health_check_enabled = True  # it may have been idle since before the server restarted
    with _refusing_to_lose() as left:
        try:
            yield
        finally:
            left += _drop_open_transactions(besides=in_transactions)
            for each in _opened(besides=callers):
                with suppress(Error):
                    each.close_if_unusable_or_obsolete()
            if is_kept():
                close_caches()


@cache
def _wait_when_full(backend: Any) -> None:
    """Django has no signal for a connection that is refused, and each thread has its own instance of the backend."""
    connect = backend.get_new_connection

    def get_new_connection(self: Any, parameters: Any) -> Any:
        return once_there_is_room(partial(connect, self, parameters), to_the_ledger=self.alias == ledger_alias())

    backend.get_new_connection = get_new_connection


def _keep_out_of_pools() -> None:
    """If a timeout or a cancel stops a thread that waits for psycopg's pool, that is one connection short for good."""
    for alias, given in connections.settings.items():
        if given["OPTIONS"].get("pool") and not (theirs := connections[alias]).connection:
            options = given["OPTIONS"] | {"pool": False}
            theirs.settings_dict = given | {"OPTIONS": options, "CONN_MAX_AGE": KEEPING_SECONDS}


@contextmanager
def _own_thread_for_the_orm(shared: list[Any]) -> Iterator[None]:
    """As an async view has. Otherwise all async jobs would take turns at one connection, which nobody closes."""

    def close() -> list[str]:
        left = _drop_open_transactions(besides=shared)
        for each in _opened(besides=shared):
            each.close()
        return left

    key, executors = ThreadSensitiveContext(), SyncToAsync.context_to_thread_executor
    if shared:
        executors[key] = ThreadPoolExecutor(1, initializer=_use, initargs=(shared,))
    with _refusing_to_lose() as left, Bound(SyncToAsync.thread_sensitive_context, key):
        try:
            yield
        finally:
            if executor := executors.pop(key, None):  # asgiref makes it at the first call
                closing = executor.submit(close)
                executor.shutdown(wait=False)
                with suppress(TimeoutError, Error):
                    left += closing.result(CLOSING_SECONDS)


@contextmanager
def _sharing_the_tests_connections() -> Iterator[list[Any]]:
    with ExitStack() as stack:
        for each in (shared := _opened()):
            each.inc_thread_sharing()
            stack.callback(each.dec_thread_sharing)
            stack.enter_context(committing_in_a_test(each))
            if each.alias == ledger_alias():
                stack.enter_context(Bound(of_the_test, each))
        yield shared


def _use(shared: list[Any]) -> None:
    for each in shared:
        connections[each.alias] = each


def _opened(*, besides: Collection[Any] = ()) -> list[Any]:
    return [each for each in connections.all(initialized_only=True) if each.connection and each not in besides]


def _drop_open_transactions(*, besides: Collection[Any]) -> list[str]:
    """Returns the aliases of those that had writes."""
    left_open = list(filter(is_open, _opened(besides=besides)))
    written = [each.alias for each in left_open if _has_written(each)]
    for each in left_open:
        del connections[each.alias]  # a block that was never left would hold the next job too
        with suppress(Error):
            each.close()
    return written


def _has_written(connection: Any) -> bool:
    if connection.vendor != "postgresql":
        return in_the_drivers_transaction(connection.connection)
    with suppress(Error), connection.cursor() as cursor:
        cursor.execute("SELECT txid_current_if_assigned()")
        return cursor.fetchone()[0] is not None
    return True


@contextmanager
def _refusing_to_lose() -> Iterator[list[str]]:
    """The block adds the aliases of the databases in which it has dropped writes."""
    left: list[str] = []
    try:
        yield left
    except (Skip, SystemExit):  # neither is a failure
        if not left:
            raise
    if left:
        raise Permanent(
            f"It left a transaction open on the database {left[0]!r}, so its changes were dropped. "
            "Commit them, or roll them back if they are not wanted."
        )
