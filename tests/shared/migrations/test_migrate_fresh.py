"""`migrate_fresh` in a database that holds other things too."""

import pytest
from sqlalchemy import inspect, text

from shared.migrations import declared_schema, migrate, migrate_fresh
from taskflow.base.errors import Refused
from taskflow.database import reading, transaction
from tests.support.people import person
from tests.support.release import on_first_release


def execute(*statements):
    with transaction() as db:
        for statement in statements:
            db.execute(text(statement))


def count(table):
    with reading() as db:
        return db.scalar(text(f"SELECT count(*) FROM {table}"))


def test_other_tables_and_views_stay(database):
    person()
    execute("CREATE TABLE shop (id int)", "INSERT INTO shop VALUES (1)", "CREATE VIEW window_ AS SELECT * FROM shop")
    migrate_fresh()
    assert (count("users"), count("shop"), count("window_")) == (0, 1, 1)


@pytest.mark.parametrize(
    "statements",
    [
        ["CREATE TABLE theirs (id bigint REFERENCES Users ON DELETE CASCADE)", "INSERT INTO theirs VALUES (1)"],
        ["CREATE VIEW theirs AS SELECT id FROM users"],
    ],
    ids=["foreign key", "view"],
)
def test_nothing_is_dropped_while_something_else_depends_on_it(database, statements):
    person()
    execute(*statements)
    with pytest.raises(Refused, match=r"Nothing was dropped.*theirs"):
        migrate_fresh()
    assert (count("users"), count("theirs")) == (1, 1)


@pytest.mark.parametrize("command", [migrate, migrate_fresh])
@pytest.mark.parametrize(("table", "value"), [("users", "x"), ("alembic_version", "0001"), ("alembic_version", "ab1")])
def test_another_programs_table_with_one_of_our_names_is_left_alone(empty_database, command, table, value):
    execute(f"CREATE TABLE {table} (version_num text)", f"INSERT INTO {table} VALUES ('{value}')")
    with pytest.raises(Refused, match=f"did not make.*{table}"):
        command()
    with reading() as db:
        assert inspect(db.connection()).get_table_names() == [table]
        assert db.scalar(text(f"SELECT version_num FROM {table}")) == value


@pytest.mark.processes
def test_first_releases_tables_are_dropped(empty_database):
    on_first_release("from shared.seeding import seed\nseed(2, 2)")
    migrate_fresh()
    assert (count("users"), count("tasks"), migrate()) == (0, 0, [])


@pytest.mark.processes
def test_table_is_not_ours_before_the_migration_that_makes_one_of_its_name(empty_database, monkeypatch):
    on_first_release("")
    execute("CREATE TABLE later (id int)", "INSERT INTO later VALUES (1)")
    monkeypatch.setattr(declared_schema(), "tables", {**declared_schema().tables, "later": None})
    with pytest.raises(Refused, match=r"did not make.*later"):
        migrate_fresh()
    assert (count("users"), count("later")) == (0, 1)


@pytest.mark.processes
def test_upgrade_leaves_common_table_names_to_others(empty_database):
    on_first_release("")
    theirs = ("logins", "storage_owners", "environment")
    for table in theirs:
        execute(f"CREATE TABLE {table} (id int PRIMARY KEY)", f"INSERT INTO {table} VALUES (1)")
    migrate()
    migrate_fresh()
    assert [count(table) for table in theirs] == [1, 1, 1]
