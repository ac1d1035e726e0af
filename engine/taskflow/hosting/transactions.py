"""What the ledger needs of a framework whose transactions are not SQLAlchemy's."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Transactions(Protocol):
    """Each answer is for the calling thread, and for the database that holds the ledger."""

    def is_open(self) -> bool:
        """Whether the app's code is inside a transaction, so that its writes wait for a commit."""

    def check(self) -> None:
        """Raise `Refused` if what is written now could not commit together with the app's own writes."""

    def atomic(self, *, savepoint: bool = True) -> AbstractContextManager[object]:
        """A transaction, or inside one a savepoint. Without that, an exception dooms the outer one."""

    def connection(self) -> Any:
        """The driver's own: psycopg's, psycopg2's or sqlite3's."""

    def on_commit(self, action: Callable[[], None]) -> None:
        """Call it after the commit, and never if the transaction or the present savepoint rolls back."""
