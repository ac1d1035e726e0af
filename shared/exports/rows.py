"""The rows of an export, from one snapshot."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from zoneinfo import ZoneInfo

from sqlalchemy import ColumnElement, Connection, Row, func, select
from sqlalchemy.orm import aliased

from shared.exports.layout import Layout
from shared.tasks.filters import TaskFilter, visible_to
from shared.tasks.tables import Task
from shared.users.tables import User
from taskflow import clock
from taskflow.database import long_transactions, on_postgresql, reading

BATCH = 250
#: One statement reads all the rows, at the pace of the storage that takes them.
EXPORT_SECONDS = 6 * 3600

_creator, _assignee = aliased(User), aliased(User)
VALUES: dict[str, Any] = {
    **{name: getattr(Task, name) for name in ("id", "title", "description", "status", "due_at", "created_at")},
    "updated_at": func.coalesce(Task.changed_at, Task.created_at),
    "creator": _creator.name,
    "assignee": _assignee.name,
    "creator_id": Task.created_by,
    "assignee_id": Task.assigned_to,
}


@dataclass
class Snapshot:
    connection: Connection
    conditions: list[ColumnElement[bool]]
    layout: Layout
    total: int
    #: Called with the number of rows read so far.
    on_progress: Callable[[int], None]

    @property
    def zone(self) -> ZoneInfo:
        return clock.parse_zone(self.layout.timezone)

    @property
    def can_copy(self) -> bool:
        return self.connection.dialect.name == "postgresql"

    def batches(self, columns: Sequence[str]) -> Generator[Sequence[Row[*tuple[Any, ...]]], None, None]:
        rows = (
            select(*(VALUES[name].label(name) for name in columns))
            .select_from(Task)
            .outerjoin(_creator, _creator.id == Task.created_by)
            .outerjoin(_assignee, _assignee.id == Task.assigned_to)
            .where(*self.conditions)
            .order_by(Task.id)
        )
        done = 0
        with self.connection.execute(rows.execution_options(yield_per=BATCH)) as result:
            for batch in result.partitions():
                yield batch
                done += len(batch)
                self.on_progress(done)


@contextmanager
def snapshot(user: User, only: TaskFilter, layout: Layout, on_progress: Callable[[int], None]) -> Iterator[Snapshot]:
    conditions = [visible_to(user), *only.conditions(user)]
    with long_transactions(EXPORT_SECONDS), reading() as db:
        # In WAL mode, an SQLite transaction reads one snapshot anyway.
        connection = db.connection(
            execution_options={"isolation_level": "REPEATABLE READ"} if on_postgresql() else None
        )
        total = connection.execute(select(func.count()).select_from(Task).where(*conditions)).scalar_one()
        yield Snapshot(connection, conditions, layout, total, on_progress)
