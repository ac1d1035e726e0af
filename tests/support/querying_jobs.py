"""Jobs that need a connection."""

from sqlalchemy import text

from taskflow import job
from taskflow.database import reading


@job("test:querying", tries=1, timeout=1)
def querying() -> None:
    with reading() as db:
        db.execute(text("SELECT 1"))


@job("test:querying-apart", tries=1, timeout=1, isolated=True)
def querying_apart() -> None:
    with reading() as db:
        db.execute(text("SELECT 1"))
