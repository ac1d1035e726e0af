"""CSV. PostgreSQL writes it with COPY; for SQLite, the same bytes are made here."""

import re
from collections.abc import Generator
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, FromClause, Select, case, func, select, true

from shared.exports.rows import COLUMNS, Snapshot
from shared.fields import spell_time
from shared.storage.base import CHUNK
from shared.tasks.tables import Task
from shared.users.tables import User

#: A spreadsheet would take a cell that starts with one of these for a formula.
FORMULA_STARTS = "=+-@＝＋－＠\t\r\n"
_NEEDS_QUOTES = re.compile(r'[",\r\n]')


def write_csv(snapshot: Snapshot) -> Generator[bytes, None, None]:
    yield (",".join(COLUMNS) + "\n").encode("utf-8-sig")  # the mark makes Excel read accents
    if snapshot.connection.dialect.name == "postgresql":
        yield from _copied(snapshot)
        return
    for batch in snapshot.batches():
        yield "".join(",".join(map(_cell, row[: len(COLUMNS)])) + "\n" for row in batch).encode()


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return spell_time(value)
    text = "" if value is None else str(value)
    if text and text[0] in FORMULA_STARTS:
        text = f"'{text}"
    # The csv module's quoting of a lone carriage return depends on the Python version.
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _copied(snapshot: Snapshot) -> Generator[bytes, None, None]:
    connection = snapshot.connection
    connection.exec_driver_sql("SET LOCAL DateStyle = ISO; SET LOCAL jit = off")
    query = _query().where(*snapshot.conditions).compile(connection, compile_kwargs={"render_postcompile": True})
    driver: Any = connection.connection.driver_connection
    chunk, done = bytearray(), 0
    with driver.cursor() as cursor, cursor.copy(f"COPY ({query}) TO STDOUT (FORMAT csv)", query.params) as rows:
        for done, row in enumerate(rows, 1):
            chunk += row
            if len(chunk) >= CHUNK:
                yield bytes(chunk)
                chunk.clear()
                snapshot.on_progress(done)
    yield bytes(chunk)
    snapshot.on_progress(done)


def _query() -> Select[*tuple[Any, ...]]:
    creator, assignee = _name(Task.created_by), _name(Task.assigned_to)
    return (
        select(
            *(Task.id, _text(Task.title), _text(func.nullif(Task.description, "")), Task.status),
            *(creator.c.name, assignee.c.name, _time(Task.due_at), _time(Task.created_at)),
        )
        .select_from(Task)
        .outerjoin(creator, true())
        .outerjoin(assignee, true())
        .order_by(Task.id)
    )


def _name(user_id: Any) -> FromClause:
    # In this shape PostgreSQL escapes each name once and remembers it, and the rows need no sorting.
    return select(_text(User.name).label("name")).where(User.id == user_id).correlate(Task).limit(1).lateral()


def _text(column: Any) -> ColumnElement[str]:
    return case((func.ascii(column).in_(list(map(ord, FORMULA_STARTS))), func.concat("'", column)), else_=column)


def _time(column: Any) -> ColumnElement[datetime]:
    return func.date_trunc("second", func.timezone("UTC", column))
