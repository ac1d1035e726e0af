"""The process's connections: one pool that jobs and requests share, and one for the service loops of its upkeep."""

import os
from contextlib import AbstractContextManager
from weakref import WeakSet

from sqlalchemy import URL, Engine, event, make_url

from taskflow.base.context_vars import Bound
from taskflow.base.deadlines import awake_seconds
from taskflow.database.borrowed import Borrowed
from taskflow.database.chosen_pool import chosen_pool
from taskflow.database.connecting import Arguments, allow_asking, connect_arguments
from taskflow.database.elastic_pool import ElasticPool, Sizing
from taskflow.database.full_server import CALLER_SECONDS, JOB_SECONDS
from taskflow.database.host_engine import can_follow, url_of
from taskflow.database.postgresql import limits_for, postgresql_engine, with_our_options
from taskflow.database.sqlite import guard_files, sqlite_engine
from taskflow.hosting import current_host, settings
from taskflow.hosting.current import is_kept, per_host

_pools: WeakSet["Pool"] = WeakSet()
#: One for the claims, and one for the rest. A loop that is stuck in a transaction leaves the other.
UPKEEP_CONNECTIONS = 2
#: How long a loop waits for one of those before it opens another, and before it takes even the server's last.
TURN_SECONDS, STALLED_SECONDS = 0.25, 1
UPKEEP_LINGER_SECONDS = 2
#: A daemon gives back what its jobs have stopped using.
_OF_JOBS = Sizing(kept=0, linger=10, deadline=JOB_SECONDS, stalled_after=5)
_OF_CALLERS = Sizing(kept=10, linger=0, deadline=CALLER_SECONDS)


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
        self._like = None if url.get_backend_name() == "sqlite" else theirs
        self._limits = limits_for(deadline, plan_once) if deadline else None
        self.writer = self._engine(url)
        self.reader: Engine = self.writer.execution_options(postgresql_readonly=True)
        self.autocommitter: Engine = self.writer.execution_options(isolation_level="AUTOCOMMIT")
        #: When a pool with a deadline was last asked for a connection, in `awake_seconds`.
        self.used_at = 0.0
        #: The host's engines that are known to reach the same ledger.
        self.twins: WeakSet[Engine] = WeakSet()
        _pools.add(self)

    def in_use(self) -> AbstractContextManager[None]:
        """Have `transaction` and `reading` take their connections from here."""
        return Bound(chosen_pool, self)

    def connect_arguments(self) -> Arguments:
        """What its next connection would be made with. Each call asks anew, since a password may be a token."""
        arguments, options = connect_arguments(self._like or self.writer)
        return arguments, with_our_options(options) if self._like else options

    def close(self) -> None:
        """Close the connections that are idle. It can be used again."""
        self.writer.dispose()

    def _engine(self, url: URL) -> Engine:
        if url.get_backend_name() == "sqlite":
            # It grows to what its threads need at once, so none waits for another's connection.
            sizing = {"pool_size": 1 if self.deadline else 10, "max_overflow": -1, "pool_use_lifo": True}
            made = sqlite_engine(url, self.deadline, hide_parameters=True, **sizing)
            if not current_host().engine:
                guard_files(made)
        else:
            limits = (lambda: self._taker()._limits or own) if (own := self._limits) else None
            elastic = {"poolclass": ElasticPool, "sizing": lambda: self._taker()._sizing()}
            made = postgresql_engine(url, limits, like=self._like, hide_parameters=True, **elastic)
        current_host().prepare_engine(made)
        allow_asking(made)
        if self.deadline:
            event.listen(made, "checkout", lambda *_: self._taker()._note_use())
        return made

    def _taker(self) -> "Pool":
        """The pool in whose name a connection of this one's engine is being taken."""
        chosen: Pool | None = chosen_pool.get()
        return chosen if chosen and chosen.writer is self.writer else self

    def _sizing(self) -> Sizing:
        if self.deadline:  # its caller has a deadline to keep, and says what is wrong
            return Sizing(kept=1, linger=0, deadline=0, limits=self._limits)
        return _OF_JOBS if is_kept() else _OF_CALLERS

    def _note_use(self) -> None:
        self.used_at = awake_seconds()


class UpkeepPool(Pool):
    """A service loop's. On PostgreSQL, all of a process's take turns at the same connections, each with its limits."""

    def __init__(self, deadline: float, *, plan_once: bool = False) -> None:
        self._upkeep = _upkeep()
        super().__init__(deadline, plan_once=plan_once)
        self._size = Sizing(
            UPKEEP_CONNECTIONS, UPKEEP_LINGER_SECONDS, deadline, TURN_SECONDS, STALLED_SECONDS, self._limits
        )

    def close(self) -> None:
        """Those that it shares stay open until the last of their users has closed."""
        self._upkeep.users.discard(self)
        if self.writer is not self._upkeep.engine or not self._upkeep.users:
            super().close()

    def _engine(self, url: URL) -> Engine:
        if url.get_backend_name() == "sqlite":
            return super()._engine(url)
        self._upkeep.engine = self._upkeep.engine or super()._engine(url)
        return self._upkeep.engine

    def _sizing(self) -> Sizing:
        return self._size

    def _note_use(self) -> None:
        super()._note_use()
        self._upkeep.users.add(self)


class _Upkeep:
    def __init__(self) -> None:
        self.engine: Engine | None = None
        self.users: WeakSet[Pool] = WeakSet()

    def close(self) -> None:
        if self.engine:
            self.engine.dispose()


_upkeep = per_host(_Upkeep)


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
    return _tests_pool() if has_only_the_tests_connection() else chosen_pool.get() or shared_pool()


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
