"""Which token started which run. A token with the scope `runs` knows of no others."""

from sqlalchemy import exists, insert, select
from sqlalchemy.orm import Session

from shared.pruning import delete_in_batches
from shared.runs.tables import run_starters
from taskflow.history import run_rows


def record_starter(db: Session, run_id: int, token_id: int) -> None:
    db.execute(insert(run_starters).values(run_id=run_id, token_id=token_id))


def starter_of(db: Session, run_id: int) -> int | None:
    token_id: int | None = db.scalar(select(run_starters.c.token_id).filter_by(run_id=run_id))
    return token_id


def prune_starters() -> None:
    delete_in_batches(run_starters, ~exists().where(run_rows.c.id == run_starters.c.run_id))
