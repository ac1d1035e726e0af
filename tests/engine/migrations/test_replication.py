"""PostgreSQL refuses to change a table that has no key while a publication covers it."""

import pytest
from sqlalchemy import func, inspect, select, text

from shared.migrations import migrate
from taskflow import job
from taskflow.database import engine, reading, transaction
from taskflow.database.schema import db_now
from taskflow.ledger import tallies
from taskflow.ledger.limit_tables import starts
from taskflow.ledger.tally_tables import kept_endings
from tests.support.ledger import admit
from tests.support.release import on_second_release

THEIR_ROWS = """
    from taskflow.database import transaction
    from taskflow.database.schema import db_now
    from taskflow.ledger.tables import starts
    from taskflow.ledger.tally_tables import kept_endings

    with transaction() as db:
        for _ in range(2):
            db.execute(starts.insert().values(job="limited", counts_until=db_now(-1)))
            db.execute(kept_endings.insert().values(job="it", state="failed", run_at=db_now(), finished_at=db_now(-60)))
    print(0)
"""


def counts():
    with reading() as db:
        return [db.scalar(select(func.count()).select_from(each)) for each in (starts, kept_endings)]


def test_every_table_has_a_primary_key(database):
    schema = inspect(engine())
    assert [
        each for each in schema.get_table_names() if not schema.get_pk_constraint(each)["constrained_columns"]
    ] == []


@pytest.mark.processes
def test_published_database_is_upgraded_and_its_rows_can_be_deleted(empty_database, database):
    on_second_release(THEIR_ROWS)
    if database == "postgres":
        with transaction() as db:
            db.execute(text("CREATE PUBLICATION everything FOR ALL TABLES"))
    migrate()
    with transaction() as db:  # as a worker of the release before, which names no id
        db.execute(starts.insert().values(job="limited", counts_until=db_now(-1)))
    assert counts() == [3, 2]

    (limited := job("limited", rate="1/s")(lambda: None)).dispatch()
    admit(limited)
    tallies.roll_up(seconds=1)
    assert counts() == [0, 0]
