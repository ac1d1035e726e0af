"""The fast path: PostgreSQL writes a file's lines itself, and sends them with COPY."""

from collections.abc import Callable, Generator, Sequence
from itertools import islice
from typing import Any

from sqlalchemy import ColumnElement, Select, select, true

from shared.exports.layout import TEXTS, TIMES
from shared.exports.rows import VALUES, Snapshot
from shared.storage.base import CHUNK
from shared.tasks.tables import Task
from shared.users.tables import User
from taskflow.database import set_local

Spelling = Callable[[Any], ColumnElement[Any]]
_PEOPLE = {"creator": Task.created_by, "assignee": Task.assigned_to}
_LINES_AT_ONCE = 50


def spelled_rows(
    snapshot: Snapshot, columns: Sequence[str], *, text: Spelling, time: Spelling
) -> Select[*tuple[Any, ...]]:
    """The export's rows, with what people typed spelled by `text`, and times by `time`."""
    query: Select[*tuple[Any, ...]] = select().select_from(Task).where(*snapshot.conditions).order_by(Task.id)
    value: ColumnElement[Any]
    for name in columns:
        if name in _PEOPLE:
            # In this shape PostgreSQL spells each name once and remembers it, and the rows need no sorting.
            person = select(text(User.name).label("name")).where(User.id == _PEOPLE[name]).correlate(Task)
            joined = person.limit(1).lateral()
            query, value = query.outerjoin(joined, true()), joined.c.name
        else:
            value = text(VALUES[name]) if name in TEXTS else time(VALUES[name]) if name in TIMES else VALUES[name]
        query = query.add_columns(value.label(name))
    return query


def copied(snapshot: Snapshot, rows: Select[*tuple[Any, ...]], options: str) -> Generator[bytes, None, None]:
    """Each chunk ends with a whole row."""
    connection = snapshot.connection
    set_local(connection, DateStyle="ISO", jit="off")
    query = rows.compile(connection, compile_kwargs={"render_postcompile": True})
    driver: Any = connection.connection.driver_connection
    chunk, done = bytearray(), 0
    with driver.cursor() as cursor, cursor.copy(f"COPY ({query}) TO STDOUT ({options})", query.params) as copy:
        lines = iter(copy)
        while some := list(islice(lines, _LINES_AT_ONCE)):
            chunk += b"".join(some)
            done += len(some)
            if len(chunk) >= CHUNK:
                yield bytes(chunk)
                chunk.clear()
                snapshot.on_progress(done)
    yield bytes(chunk)
    snapshot.on_progress(done)
