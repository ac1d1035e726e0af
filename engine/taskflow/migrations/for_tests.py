"""Making and emptying the ledgers of tests. The database is the app's choice, and may be a real one."""

import os
import re
import socket
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, Connection, Engine, Table, delete, event, false, inspect, select, true
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from taskflow.base.errors import Refused
from taskflow.database import engine, on_postgresql, reading, transaction
from taskflow.database.host_engine import can_follow
from taskflow.database.joining import identity, refuse_another_engine
from taskflow.database.schema import PREFIX
from taskflow.hosting import current_host
from taskflow.hosting.under_test import OF_A_TEST
from taskflow.ledger.retention import erase_everything, erase_runs_of
from taskflow.ledger.tables import leases, runs
from taskflow.migrations import ENGINE, metadata

_INSERT = re.compile(rf"INSERT INTO ({PREFIX}\w+)")
#: The ledgers that held nothing real when this process first wrote to them, and those that this test has found so.
_claimed: dict[object, Engine] = {}
_checked: set[object] = set()
#: Those that have been written to since `start_afresh`.
_used: set[object] = set()
#: The tables that this process has added rows to. Rows in any other are someone else's.
_added_to: set[str] = set()
#: Their rows go with their runs.
_OF_RUNS = {each for each in metadata.sorted_tables for key in each.foreign_keys if key.references(runs)} - {runs}


def refuse_another_than_the_apps() -> None:
    """An engine that cannot be followed leaves no choice but to go by the setting."""
    if (theirs := current_host().engine) and not can_follow(theirs):
        refuse_another_engine(theirs)


def make_usable(db: Session | None) -> None:
    """For a test without `ledger`, at its first write: a database that tests do not dispatch to is left alone."""
    if db is None:
        refuse_another_than_the_apps()
    # On SQLite, the session may hold the write lock already.
    with nullcontext(db.connection()) if db and not on_postgresql() else engine().begin() as connection:
        if not inspect(connection).has_table(runs.name):
            driver: Any = connection.connection.driver_connection
            if not on_postgresql() and not driver.in_transaction:
                connection.exec_driver_sql("BEGIN")  # or a rollback would keep the tables, and not their version
            ENGINE.upgrade(connection)
        if identity(connection) not in _checked:
            _claim(connection)


def check_again() -> None:
    """Before each test, since real use may have begun meanwhile."""
    _checked.clear()


def claim() -> bool:
    """Refuses a database that is in real use. True means that it has been written to since `start_afresh`."""
    with reading() as db:
        written_to = identity(db.connection()) in _used
        _claim(db.connection())
    return written_to


def clean_up() -> None:
    with transaction() as db:
        _claimed[identity(db.connection())] = engine()  # on PostgreSQL, making the tables has changed its identity
        _delete_what_tests_made(db.connection())


def erase() -> None:
    """For a database that is known to be the tests' own."""
    with engine().begin() as connection:
        erase_everything(connection)


def start_afresh() -> None:
    """Before a test's `setUp`, whose runs its ledger is to keep."""
    while _used:
        _empty(_used.pop())
    check_again()


def _empty(key: object) -> None:
    if _claimed[key].dialect.name != "sqlite" or Path(str(key)).exists():
        with suppress(DBAPIError), _claimed[key].begin() as connection:  # the tests may have dropped it
            if identity(connection) == key:
                _delete_what_tests_made(connection)


def clean_up_all() -> None:
    """When the tests end, since the next process could not tell whose the rows other than runs are."""
    for key, each in _claimed.items():
        _empty(key)
        each.dispose()
    if _claimed:
        event.remove(Engine, "after_cursor_execute", _note_insert)
    _claimed.clear()
    _used.clear()


def _claim(connection: Connection) -> None:
    if (table := _table_in_real_use(connection)) is not None:
        raise Refused(
            f"The database {engine().url.database} has rows in {table.name} that are not known to be a test's, so it "
            "may be a real one, and nothing was written to it. Give the tests a database of their own. If this is "
            "theirs, and a test that was killed left the rows, drop the database or all its tables that start with "
            f"{PREFIX}."
        )
    if not _claimed:
        event.listen(Engine, "after_cursor_execute", _note_insert)
    _claimed[key := identity(connection)] = engine()
    _checked.add(key)
    _used.add(key)


def _note_insert(_connection: Connection, _cursor: Any, statement: str, *_: Any) -> None:
    _added_to.update(_INSERT.findall(statement))


def _delete_what_tests_made(connection: Connection) -> None:
    """Once someone else has used the ledger too, only runs and leases can be told apart."""
    if _table_in_real_use(connection) is None:
        erase_everything(connection)
    else:
        erase_runs_of(connection, OF_A_TEST)
        connection.execute(delete(leases).where(_of_this_process()))


def _table_in_real_use(connection: Connection) -> Table | None:
    present, claimed = inspect(connection).get_table_names(), identity(connection) in _claimed
    for table in (runs, *(each for each in metadata.sorted_tables if each is not runs and each not in _OF_RUNS)):
        any_row = select(1).select_from(table).where(_of_others(table, claimed)).limit(1)
        if table.name in present and connection.scalar(any_row):
            return table
    return None


def _of_others(table: Table, claimed: bool) -> ColumnElement[bool]:
    """The rows that no test is known to have made."""
    if table is runs:
        unmarked = runs.c.request_id.is_distinct_from(OF_A_TEST)
        # A row of skipped slots has no request to carry the mark. Another's beat would show in the leases.
        return unmarked & runs.c.last_slot.is_(None) if claimed else unmarked
    if table is leases:
        return ~_of_this_process()
    return false() if claimed and table.name in _added_to else true()


def _of_this_process() -> ColumnElement[bool]:
    return leases.c.id.startswith(f"{socket.gethostname()}:{os.getpid()}:", autoescape=True)
