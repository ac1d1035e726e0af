import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import select, text

from shared.migrations import declared_schema, is_behind, migrate, migrate_fresh
from shared.tasks.tables import SEARCH_INDEX
from shared.users.tables import User
from taskflow.base.errors import Refused
from taskflow.database import reading, transaction
from taskflow.migrations import can_be_compared
from taskflow.migrations import metadata as engine_tables
from tests.support.people import person
from tests.support.site import configure


def unversioned(name, *_):
    return name not in ("taskflow_alembic_version", SEARCH_INDEX)


@pytest.mark.filterwarnings("ignore:.*expression-based index")
def test_migrations_build_the_declared_schema(database):
    with reading() as db:
        assert (
            compare_metadata(
                MigrationContext.configure(
                    db.connection(), opts={"include_name": unversioned, "include_object": can_be_compared}
                ),
                [declared_schema(), engine_tables],
            )
            == []
        )
    assert migrate() == []


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_a_database_that_cannot_hold_all_text_is_refused(postgres, encoding):
    configure(DATABASE_URL=postgres.url(postgres.new_database(f"template0 ENCODING {encoding}")))
    with pytest.raises(Refused, match=f"encoding is {encoding}"):
        migrate()


def test_fresh_migration_empties_the_database(database):
    person()
    assert migrate_fresh()[0] == "0001 Create the tables"
    with reading() as db:
        assert db.scalars(select(User)).all() == []


def test_database_from_a_newer_release_is_not_migrated_but_still_served():
    with transaction() as db:
        db.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(Refused, match="newer"):
        migrate()
    assert not is_behind()
