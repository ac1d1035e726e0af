"""The record of logins, by which one can end before its token expires."""

import secrets
from datetime import datetime, timedelta

from sqlalchemy import insert, select
from sqlalchemy.orm import Session

from shared.pruning import delete_in_batches
from shared.users.tables import logins
from taskflow.database import transaction, upsert
from taskflow.database.schema import db_now

#: A token expires on a web host's clock, which may be behind the database's.
KEPT_PAST_EXPIRY = timedelta(days=1)


def start_login(expires_at: datetime) -> str:
    key = secrets.token_hex(16)
    with transaction() as db:
        db.execute(insert(logins).values(key=key, ended=False, expires_at=expires_at))
    return key


def end_login(key: str, expires_at: datetime) -> None:
    ended = upsert(logins).values(key=key, ended=True, expires_at=expires_at)
    with transaction() as db:
        db.execute(ended.on_conflict_do_update(index_elements=[logins.c.key], set_={"ended": True}))


def has_ended(db: Session, key: str) -> bool | None:
    """None if there is no record of the login."""
    ended: bool | None = db.scalar(select(logins.c.ended).where(logins.c.key == key))
    return ended


def prune_logins() -> None:
    delete_in_batches(logins, logins.c.expires_at <= db_now(-KEPT_PAST_EXPIRY.total_seconds()))
