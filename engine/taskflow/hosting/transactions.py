"""What the ledger needs of a framework whose transactions are not SQLAlchemy's."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Transactions(Protocol):
    """Each answer is for the calling thread, and for the database that holds the ledger."""

    def connection(self) -> AbstractContextManager[Any]:
        """Lend the driver's own for a block: psycopg's, psycopg2's or sqlite3's."""

    def atomic(self) -> AbstractContextManager[object]:
        """A transaction, or inside one a savepoint."""

    def on_commit(self, action: Callable[[], None]) -> None:
        """Call it after the commit, and never if the transaction or the present savepoint rolls back."""

    def is_open(self) -> bool:
        """Whether the app's code is inside a transaction, so that its writes wait for a commit."""

    def must_roll_back(self) -> bool:
        """Whether the present block can no longer commit."""

    def set_rollback(self) -> None:
        """A statement has failed, which may have cost the present block its writes."""

    def writes_elsewhere(self) -> str | None:
        """The name of another database in which the app has uncommitted writes."""
