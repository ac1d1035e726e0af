"""Which token started which run. A token with the scope `runs` knows of no others."""

from sqlalchemy import delete, exists, insert, select
from sqlalchemy.orm import Session

from shared.runs.tables import run_starters
from taskflow.database import transaction
from taskflow.ledger.tables import runs

BATCH = 2000


def record_starter(db: Session, run_id: int, token_id: int) -> None:
    db.execute(insert(run_starters).values(run_id=run_id, token_id=token_id))


def starter_of(db: Session, run_id: int) -> int | None:
    token_id: int | None = db.scalar(select(run_starters.c.token_id).filter_by(run_id=run_id))
    return token_id


def prune_starters() -> None:
    run_id = run_starters.c.run_id
    batch = select(run_id).where(~exists().where(runs.c.id == run_id)).limit(BATCH).with_for_update(skip_locked=True)
    while True:
        with transaction() as db:
            if not db.execute(delete(run_starters).where(run_id.in_(batch)).returning(run_id)).all():
                return
