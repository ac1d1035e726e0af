"""Finding out whether the ledger takes a run."""

import secrets

from sqlalchemy import delete, func, insert, select

from taskflow.database import on_postgresql, set_local, transaction
from taskflow.database.schema import db_now
from taskflow.ledger.tables import DONE, runs


def probe_database() -> None:
    """Raise unless the ledger takes a run, and its disk has room."""
    # No run has a negative id, and giving one uses up no number.
    this = {"id": -1 - secrets.randbits(62), "job": "probe", "queue": "probe", "state": DONE}
    with transaction() as db:
        db.execute(insert(runs).values(**this, created_at=db_now(), run_at=db_now(), finished_at=db_now()))
        db.execute(delete(runs).where(runs.c.id == this["id"]))
        if on_postgresql() and db.scalar(select(func.current_setting("temp_file_limit"))) != "0":
            # One row fits into a page that has room left. These do not fit into memory, and need a new file.
            set_local(db.connection(), work_mem="64kB")
            db.execute(select(func.count()).select_from(func.generate_series(1, 3000)))
