"""Deleting rows that have served their time, without holding up the requests that use their table."""

from sqlalchemy import ColumnElement, Table, delete, select, tuple_

from taskflow.database import transaction

BATCH = 2000


def delete_in_batches(table: Table, condition: ColumnElement[bool]) -> None:
    """Each batch is a transaction. Rows that are locked are left for the next time."""
    key = tuple(table.primary_key)
    batch = select(*key).where(condition).limit(BATCH).with_for_update(skip_locked=True)
    while True:
        with transaction() as db:
            if not db.execute(delete(table).where(tuple_(*key).in_(batch)).returning(*key)).all():
                return
