"""The process's connections: one pool that jobs and requests share, and one for each service loop of its upkeep."""

import os
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from sqlalchemy import Engine, event, make_url

from taskflow.base.context_vars import Bound
from taskflow.base.deadlines import awake_seconds
from taskflow.database.borrowed import Borrowed
from taskflow.database.connecting import Arguments, allow_asking, connect_arguments
from taskflow.database.host_engine import can_follow, url_of
from taskflow.database.postgresql import postgresql_engine, with_our_options
from taskflow.database.sqlite import guard_files, sqlite_engine
from taskflow.hosting import current_host, settings
from taskflow.hosting.current import per_host

_pools: WeakSet["Pool"] = WeakSet()
_chosen: ContextVar["Pool | None"] = ContextVar("pool", default=None)


class Pool:
    """With a `deadline`, it keeps one connection, whose statements take no longer and wait for no lock.

    `plan_once` suits one that repeats a few statements, each of which is written for one index.
    """

    def __init__(self, deadline: float | None = None, *, plan_once: bool = False) -> None:
        self.deadline, host = deadline, current_host()
        theirs = None if "database_url" in settings().model_fields_set else host.engine
        if host.under_test and host.engine and not theirs and can_follow(host.engine):
            theirs = host.engine  # the variable may be left over in a shell, and name a real database
        url = url_of(theirs) if theirs else make_url(settings().required_database_url())
        # It grows to what its threads need at once, so none waits for another's connection.
        sizing: dict[str, Any] = {"pool_size": 1 if deadline else 10, "max_overflow": -1, "pool_use_lifo": True}
        self._like = None if url.get_backend_name() == "sqlite" else theirs
        if url.get_backend_name() == "sqlite":
            self.writer = sqlite_engine(url, deadline, hide_parameters=True, **sizing)
        else:
            self.writer = postgresql_engine(
                url, deadline, like=theirs, plan_once=plan_once, hide_parameters=True, **sizing
            )
        if not host.engine and url.get_backend_name() == "sqlite":
            guard_files(self.writer)
        host.prepare_engine(self.writer)
        allow_asking(self.writer)
        self.reader: Engine = self.writer.execution_options(postgresql_readonly=True)
        self.autocommitter: Engine = self.writer.execution_options(isolation_level="AUTOCOMMIT")
        #: When a pool with a deadline was last asked for a connection, in `awake_seconds`.
        self.used_at = 0.0
        if deadline:
            event.listen(self.writer, "checkout", lambda *_: setattr(self, "used_at", awake_seconds()))
        #: The host's engines that are known to reach the same ledger.
        self.twins: WeakSet[Engine] = WeakSet()
        _pools.add(self)

    def in_use(self) -> AbstractContextManager[None]:
        """Have `transaction` and `reading` take their connections from here."""
        return Bound(_chosen, self)

    def connect_arguments(self) -> Arguments:
        """What its next connection would be made with. Each call asks anew, since a password may be a token."""
        arguments, options = connect_arguments(self._like or self.writer)
        return arguments, with_our_options(options) if self._like else options

    def close(self) -> None:
        """Close the connections that are idle. It can be used again."""
        self.writer.dispose()


class _TestsPool(Pool):
    """Only the test's own connection sees what the test has written, and is rolled back with it."""

    def __init__(self) -> None:
        self.writer = self.reader = borrowed().unseen
        self.autocommitter, self.deadline, self.twins = borrowed().bare, None, WeakSet()


@per_host
def shared_pool() -> Pool:
    return Pool()


@per_host
def borrowed() -> Borrowed:
    host = current_host()
    assert host.transactions is not None
    assert host.engine is not None
    return Borrowed(host.transactions, host.engine.url)


_tests_pool = per_host(_TestsPool)


def has_only_the_tests_connection() -> bool:
    """A framework with transactions of its own also makes the tests' database, and takes back what each test did."""
    return (host := current_host()).transactions is not None and host.under_test


def current_pool() -> Pool:
    return _tests_pool() if has_only_the_tests_connection() else _chosen.get() or shared_pool()


def in_upkeep() -> bool:
    """Whether the caller has chosen a pool of its own, as a service loop does."""
    return _chosen.get() is not None


def engine() -> Engine:
    return current_pool().writer


def on_postgresql() -> bool:
    return engine().dialect.name == "postgresql"


def _before_fork() -> None:
    for pool in list(_pools):
        if not pool.deadline:  # a job that forks must not take their connections from the service loops
            pool.close()


def _after_fork() -> None:
    for pool in list(_pools):
        pool.writer.dispose(close=False)


# A connection that two processes use mixes up their answers, and on SQLite their locks.
os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
