"""Finding out whether the ledger takes a run."""

import secrets

from sqlalchemy import delete, insert
from sqlalchemy.orm import Session

from taskflow.database.schema import db_now
from taskflow.ledger.tables import DONE, runs


def write_probe(db: Session) -> None:
    # No run has a negative id, and giving one uses up no number.
    this = {"id": -1 - secrets.randbits(62), "job": "probe", "queue": "probe", "state": DONE}
    db.execute(insert(runs).values(**this, created_at=db_now(), run_at=db_now(), finished_at=db_now()))
    db.execute(delete(runs).where(runs.c.id == this["id"]))
