"""SQLAlchemy on a connection that the host lends, so that the ledger's statements are in the host's transaction."""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import Any

from sqlalchemy import URL, Connection, Engine, ExceptionContext, QueuePool, event
from sqlalchemy.exc import DBAPIError, OperationalError

from taskflow.base.errors import Refused
from taskflow.database.plain_cursors import CURSORS
from taskflow.database.sqlite import BUSY_SECONDS
from taskflow.hosting.transactions import Transactions

#: What a SQLAlchemy transaction stands for. It is given the driver's connection.
Block = Callable[[Any], AbstractContextManager[object]]
_LIMITS = ("idle_in_transaction_session_timeout", "lock_timeout", "statement_timeout")
DOOMED = "The app's transaction can no longer commit, since a statement in it has failed. Leave its block first."


class Borrowed:
    """Engines on the host's connection, which differ in what beginning and ending a transaction does."""

    def __init__(self, transactions: Transactions, url: URL) -> None:
        self._transactions, self._url = transactions, url
        self._savepoints = count(1)
        self._turn = threading.RLock()
        kind: Any = url.get_dialect()
        options = {"use_native_hstore": False} if url.get_backend_name() == "postgresql" else {}
        self._dialect = kind(dbapi=kind.import_dbapi(), **options)
        #: A transaction of the host's, or a savepoint in one.
        self.atomic = self._engine(lambda _: transactions.atomic(), transactions.must_roll_back)
        #: In tests, these two stand in for connections of the engine's own. The host knows nothing of their savepoints.
        self.unseen, self.bare = self._engine(self._unseen), self._engine(nullcontext)
        with self.bare.connect() as connection:
            self._dialect.initialize(connection)

    def _engine(self, block: Block, must_roll_back: Callable[[], bool] = lambda: False) -> Engine:
        lend: Any = partial(_Loan, self._transactions, self._dialect, block, must_roll_back)
        pool = QueuePool(lambda: lend(), max_overflow=-1)
        engine = Engine(pool, self._dialect, self._url, hide_parameters=True)
        event.listen(engine, "begin", lambda connection: connection.connection.begin())
        event.listen(engine, "handle_error", _leave_to_the_host)
        return engine

    @contextmanager
    def _unseen(self, driver: Any) -> Iterator[None]:
        if not self._turn.acquire(timeout=BUSY_SECONDS):  # one thread's savepoint would end another's
            raise Refused("A test has one connection, and another thread is keeping a transaction open on it.")
        try:
            with _savepoint(driver, f"taskflow_{next(self._savepoints)}"):
                yield
        finally:
            self._turn.release()


def _leave_to_the_host(context: ExceptionContext) -> BaseException | None:
    """It says whether the connection is of any more use, once its blocks have ended. Its own errors are not wrapped."""
    context.is_disconnect = False
    return None if isinstance(context.sqlalchemy_exception, DBAPIError | None) else context.original_exception


def is_lost(connection: Connection) -> bool:
    """Whether the server went away during its last transaction, whoever noticed that."""
    loan = None if connection.invalidated else connection.connection.dbapi_connection
    return loan is None or (isinstance(loan, _Loan) and loan.was_closed)


class _RolledBack(Exception):
    pass


class _Loan:
    """Stands in for a driver's connection. It has the host's from the start of a transaction to its end."""

    was_closed = False

    def __init__(
        self, transactions: Transactions, dialect: Any, block: Block, must_roll_back: Callable[[], bool]
    ) -> None:
        self._transactions, self._dialect = transactions, dialect
        self._block, self._must_roll_back = block, must_roll_back
        self._blocks = ExitStack()
        self._driver: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)

    def begin(self) -> None:
        if self._driver is not None:
            return
        try:
            with ExitStack() as blocks:
                driver = blocks.enter_context(self._transactions.connection())
                blocks.callback(lambda: setattr(self, "was_closed", bool(getattr(driver, "closed", False))))
                blocks.enter_context(self._block(driver))
                self._blocks, self._driver = blocks.pop_all(), driver
        except Exception as error:  # the host wraps the driver's errors, and the engine would not know an outage
            if isinstance(error.__cause__, self._dialect.dbapi.OperationalError | self._dialect.dbapi.InterfaceError):
                raise OperationalError(None, None, error.__cause__) from error
            raise

    def cursor(self) -> Any:
        self.begin()
        if self._must_roll_back():  # on SQLite, a write would seem to succeed
            raise Refused(DOOMED)
        return CURSORS[self._dialect.driver](self._driver)

    def commit(self) -> None:
        self._end(None)

    def rollback(self) -> None:
        self._end(_RolledBack())

    close = rollback

    def _end(self, error: _RolledBack | None) -> None:
        self._driver = None
        self._blocks.__exit__(_RolledBack if error else None, error, None)


@contextmanager
def _savepoint(driver: Any, name: str) -> Iterator[None]:
    on_sqlite = isinstance(driver, sqlite3.Connection)
    if not on_sqlite and driver.autocommit and not driver.info.transaction_status:
        begin, keep, undo = ["BEGIN"], ["COMMIT"], ["ROLLBACK"]
    else:
        # What the block has set for its transaction would hold for the rest of the test's.
        reset = [] if on_sqlite else [f"SET LOCAL {each} TO DEFAULT" for each in _LIMITS]
        begin, keep, undo = (
            [f"SAVEPOINT {name}"],
            [f"RELEASE {name}", *reset],
            [f"ROLLBACK TO {name}", f"RELEASE {name}"],
        )
    _execute(driver, begin)
    try:
        yield
    except BaseException:
        _execute(driver, undo)
        raise
    _execute(driver, keep)


def _execute(driver: Any, statements: list[str]) -> None:
    for each in statements:
        driver.cursor().execute(each)
