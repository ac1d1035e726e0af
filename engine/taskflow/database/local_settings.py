"""PostgreSQL's settings for one transaction, and the limits of work that may take longer than its role allows."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, SessionTransaction

from taskflow.base.context_vars import Bound

#: The version that brought each, of those that not every server has.
_SINCE = {"idle_session_timeout": 14_00_00, "transaction_timeout": 17_00_00}
_allowed: ContextVar[float | None] = ContextVar("long_transactions", default=None)


def known_to(dbapi_connection: Any, settings: Mapping[str, object]) -> dict[str, object]:
    version = dbapi_connection.info.server_version
    return {name: value for name, value in settings.items() if version >= _SINCE.get(name, 0)}


def setting_statement(settings: Mapping[str, object], *, local: bool) -> str:
    """For constants. Not `set_config`, for which RDS Proxy pins a connection even if it is local.

    None stands for the setting's default.
    """
    spelled = {name: "DEFAULT" if value is None else f"'{value}'" for name, value in settings.items()}
    return "; ".join(f"SET {'LOCAL ' if local else ''}{name} = {value}" for name, value in spelled.items())


def set_local(connection: Connection, **settings: object) -> None:
    """Until the transaction ends. On SQLite it does nothing."""
    if connection.dialect.name == "postgresql":
        known = known_to(connection.connection.dbapi_connection, settings)
        connection.exec_driver_sql(setting_statement(known, local=True))


def allow(connection: Connection, seconds: float) -> None:
    """In this transaction, each statement and each pause may take this long, whatever the role's limits are."""
    limit = int(seconds * 1000)
    set_local(
        connection,
        transaction_timeout=0,  # its timer is running, and only this value stops it
        statement_timeout=limit,
        idle_in_transaction_session_timeout=limit,
        lock_timeout=0,  # the statement's limit covers the wait
    )


def long_transactions(seconds: float) -> AbstractContextManager[None]:
    """In each `transaction` and `reading` that begins in the block, these seconds replace the role's timeouts."""
    return Bound(_allowed, seconds)


def allow_if_long(db: Session) -> None:
    """For a new session, which has yet to take its connection."""
    if (seconds := _allowed.get()) is None:
        return

    @event.listens_for(db, "after_begin")
    def begun(_db: Session, transaction: SessionTransaction, connection: Connection) -> None:
        if not transaction.nested:
            allow(connection, seconds)
