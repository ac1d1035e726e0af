"""The record of deliveries."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from email import message_from_bytes, policy
from email.message import EmailMessage
from typing import Any

from sqlalchemy import Row, delete, select
from sqlalchemy.orm import Session

from shared.mail.errors import SENT
from shared.mail.tables import deliveries
from shared.storage import Missing, Unlistable, storage
from shared.storage.owners import owner_of, this_owner
from taskflow import NotFound
from taskflow.database import reading, transaction
from taskflow.database.schema import among, db_now

BATCH = 2000
#: Where caught mail is kept.
FOLDER = "mail"
Delivery = Row[*tuple[Any, ...]]


def list_deliveries(db: Session, *, limit: int, before: int | None = None, to: str | None = None) -> list[Delivery]:
    """Newest first. `to` is a recipient's address, or a part of one."""
    query = select(deliveries).order_by(deliveries.c.id.desc()).limit(limit)
    if to:
        query = query.where(deliveries.c.recipient.icontains(to, autoescape=True))
    return list(db.execute(query.where(deliveries.c.id < before) if before else query))


def accepted_by_recipient(db: Session, run_ids: Sequence[int], *, since: datetime) -> dict[str, bool]:
    """For each address that these runs tried, whether a try succeeded. Only `since` has an index."""
    theirs = among(deliveries.c.run_id, "ids", run_ids) & (deliveries.c.created_at >= since)
    tries = db.execute(select(deliveries.c.recipient, deliveries.c.status).where(theirs)).all()
    sent = {recipient for recipient, status in tries if status == SENT}
    return {recipient: recipient in sent for recipient, _ in tries}


def caught_mail(db: Session, delivery_id: int) -> EmailMessage:
    if file := db.scalar(select(deliveries.c.file).where(deliveries.c.id == delivery_id)):
        with suppress(Missing):
            return message_from_bytes(storage().read(file), policy=policy.default)
    raise NotFound("That mail was not kept.")


def prune_deliveries(*, days: int) -> int:
    old = select(deliveries.c.id, deliveries.c.file).where(deliveries.c.created_at < db_now(-days * 86400))
    owner, deleted = this_owner(), 0
    # The rows of these may have gone while their files were still another's.
    with suppress(Unlistable):  # which the doctor reports
        for file in storage().names(FOLDER) if owner.inherited else ():
            if owner_of(file) in owner.inherited:
                storage().delete(file)
    while True:
        with reading() as db:
            rows = db.execute(old.order_by(deliveries.c.created_at).limit(BATCH)).all()
        if not rows:
            return deleted
        for file in filter(owner.may_delete, (row.file for row in rows if row.file)):
            storage().delete(file)
        with transaction() as db:
            db.execute(delete(deliveries).where(deliveries.c.id.in_([row.id for row in rows])))
        deleted += len(rows)
