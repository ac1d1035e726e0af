"""Jobs that use the database, for `footprint.py`."""

from sqlalchemy import func, select

from benchmarks import work
from taskflow import job
from taskflow.database import reading, transaction

#: How long each keeps its connection.
HOLD_SECONDS = 0.1


@job("bench:querying", tries=1)
def querying(number: int) -> None:
    """Every tenth needs a second connection while it has its first, as an export does."""
    with transaction() as db:
        db.execute(select(func.pg_sleep(HOLD_SECONDS)))
        if number % 10 == 0:
            with reading() as other:
                other.execute(select(1))
    work.stamp(number)
