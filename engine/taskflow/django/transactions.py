"""Django's transactions, as the ledger uses them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from threading import current_thread, main_thread
from typing import Any

from django.db import connections, transaction

from taskflow.base.errors import Refused
from taskflow.database.writes import is_a_write
from taskflow.django.connections import is_in_memory, ledger_alias
from taskflow.hosting import Host

#: While a test's job runs: the test's connection, which the job's other threads do not have.
of_the_test: ContextVar[Any] = ContextVar("connection_of_the_test", default=None)


class _Action(partial[None]):
    """One of the engine's, among the app's own hooks of a commit."""


class DjangoTransactions:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._alias = ledger_alias()
        self._real_name = connections[self._alias].settings_dict["NAME"]

    @contextmanager
    def connection(self) -> Iterator[Any]:
        if (lent := of_the_test.get()) and lent is not connections[self._alias]:
            yield lent.connection
            return
        theirs = connections[self._alias]
        if under_test := self._host.under_test:
            self._refuse_the_real_database(theirs)
        # Another thread may have no request, and no job, whose end would close it.
        stays = theirs.connection or under_test or self._host.scope() is not None or current_thread() is main_thread()
        if under_test or not theirs.in_atomic_block or theirs.connection is None:
            theirs.cursor().close()  # it connects, checks its health, and is what a test without a database forbids
        try:
            yield theirs.connection
        finally:
            if not (stays or theirs.in_atomic_block):
                theirs.close_if_unusable_or_obsolete()

    @contextmanager
    def atomic(self) -> Iterator[None]:
        theirs = connections[self._alias]
        if theirs.vendor == "sqlite" and is_open(theirs) and not theirs.connection.in_transaction:
            theirs.cursor().execute("BEGIN IMMEDIATE")  # managed by hand, a first savepoint would commit as it ends
        with committing_in_a_test(theirs), ExitStack() as block:
            block.enter_context(transaction.atomic(theirs.alias))
            start = len(theirs.run_on_commit)
            try:
                yield
            except BaseException:
                # Python ends an abandoned block in any thread, and Django would end that thread's transaction for it.
                if connections[self._alias] is not theirs:
                    block.pop_all()
                raise
            # Django calls no hook after one that raises, and the engine must learn of the commit.
            hooks = theirs.run_on_commit
            hooks[start:] = sorted(hooks[start:], key=lambda each: not isinstance(each[1], _Action))

    def on_commit(self, action: Callable[[], None]) -> None:
        # Django tells nobody of a commit by hand. A worker's sweep finds those runs.
        if (theirs := connections[self._alias]).in_atomic_block:
            theirs.on_commit(_Action(action))

    def is_open(self) -> bool:
        return is_open(connections[self._alias])

    def must_roll_back(self) -> bool:
        theirs = connections[self._alias]
        return bool(theirs.in_atomic_block and theirs.needs_rollback)

    def set_rollback(self) -> None:
        if (theirs := connections[self._alias]).in_atomic_block:
            theirs.set_rollback(True)

    def writes_elsewhere(self) -> str | None:
        return next((each.alias for each in self._others() if _is_marked(each)), None)

    def _others(self) -> Sequence[Any]:
        return connections.all(initialized_only=True) if len(connections.settings) > 1 else []

    def _refuse_the_real_database(self, theirs: Any) -> None:
        name = theirs.settings_dict["NAME"]
        if name == self._real_name and name != theirs.settings_dict["TEST"]["NAME"] and not is_in_memory(theirs):
            raise Refused(
                f"Django has made no database for this test, and {name} may be a real one, so nothing was written to "
                "it. Use a django.test.TestCase, or pytest-django's mark `django_db`."
            )


def is_open(connection: Any) -> bool:
    """The blocks that a TestCase is wrapped in do not count: its code is to behave as it would outside them."""
    if connection.in_atomic_block:
        return not all(each._from_testcase for each in connection.atomic_blocks)
    if connection.connection is None or connection.autocommit:
        return False
    return bool(connection.settings_dict["AUTOCOMMIT"] or in_the_drivers_transaction(connection.connection))


def in_the_drivers_transaction(driver: Any) -> bool:
    return bool(driver.info.transaction_status if hasattr(driver, "info") else getattr(driver, "in_transaction", True))


@contextmanager
def committing_in_a_test(connection: Any) -> Iterator[None]:
    """In a TestCase nothing commits, so call what would have followed the block's commits."""
    is_outermost, start = connection.in_atomic_block and not is_open(connection), len(connection.run_on_commit)
    try:
        yield
    finally:
        while is_outermost and len(connection.run_on_commit) > start:
            connection.run_on_commit.pop(start)[1]()


def watch_writes(connection: Any, **_: Any) -> None:
    """For each connection that Django opens to another database than the ledger's."""
    if connection.alias != ledger_alias() and _note_write not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _note_write)  # the app may be about to pop its own from the end


def _note_write(execute: Callable[..., Any], sql: Any, parameters: Any, many: bool, context: dict[str, Any]) -> Any:
    result, connection = execute(sql, parameters, many, context), context["connection"]
    if connection.in_atomic_block and is_a_write(str(sql)) and is_open(connection) and not _is_marked(connection):
        connection.on_commit(_mark)  # Django drops it when the write commits, or rolls back with its savepoint
    return result


def _mark() -> None:
    pass


def _is_marked(connection: Any) -> bool:
    return any(each[1] is _mark for each in connection.run_on_commit) and is_open(connection)
