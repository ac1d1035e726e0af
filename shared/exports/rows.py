"""The rows of an export, from one snapshot."""

import marshal
import shutil
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from sqlalchemy import ColumnElement, Connection, Row, func, select
from sqlalchemy.orm import aliased

from shared.exports.layout import Layout
from shared.exports.scratch import scratch_folder
from shared.tasks.filters import TaskFilter, visible_to
from shared.tasks.tables import Task
from shared.users.tables import User
from taskflow import clock
from taskflow.database import long_transactions, on_postgresql, reading, set_local

BATCH = 250
#: One statement reads all the rows. Where they cannot be read ahead, it goes at the pace of the storage.
EXPORT_SECONDS = 6 * 3600

_creator, _assignee = aliased(User), aliased(User)
VALUES: dict[str, Any] = {
    **{name: getattr(Task, name) for name in ("id", "title", "description", "status", "due_at", "created_at")},
    "updated_at": func.coalesce(Task.changed_at, Task.created_at),
    "creator": _creator.name,
    "assignee": _assignee.name,
    "creator_id": Task.created_by,
    "assignee_id": Task.assigned_to,
    "remind_at": Task.remind_at,
    "repeat": Task.repeat,
}


@dataclass
class Snapshot:
    connection: Connection
    conditions: list[ColumnElement[bool]]
    layout: Layout
    total: int
    #: Called with the number of rows read so far.
    on_progress: Callable[[int], None]
    #: Ends it early, and gives back its connection.
    end: Callable[[], None]

    @property
    def zone(self) -> ZoneInfo:
        return clock.parse_zone(self.layout.timezone)

    @property
    def can_copy(self) -> bool:
        return self.connection.dialect.name == "postgresql"

    @contextmanager
    def read_ahead(self, chunks: Iterator[bytes]) -> Iterator[Iterator[bytes]]:
        """The same chunks, after they have all been read to a temporary file and the snapshot has ended.

        While it is open, vacuum clears nothing in the whole database, so it must not wait for what takes the chunks.
        Only if they would use over half of the disk's room is the rest read as it is taken.
        """
        with scratch_folder() as folder, Path(folder, "chunks").open("w+b") as file:
            count = 0
            while not self.connection.closed and file.tell() <= shutil.disk_usage(folder).free:
                if (chunk := next(chunks, None)) is None:
                    self.end()
                else:
                    marshal.dump(chunk, file)
                    count += 1
            file.seek(0)
            yield chain((marshal.load(file) for _ in range(count)), chunks)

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
def snapshot(
    user: User, only: TaskFilter, layout: Layout, on_progress: Callable[[int], None], name: str = "export"
) -> Iterator[Snapshot]:
    """`name` shows in `pg_stat_activity`, for an operator who asks what holds back vacuum."""
    conditions = [visible_to(user), *only.conditions(user)]
    with long_transactions(EXPORT_SECONDS), ExitStack() as held:
        db = held.enter_context(reading())
        # In WAL mode, an SQLite transaction reads one snapshot anyway.
        connection = db.connection(
            execution_options={"isolation_level": "REPEATABLE READ"} if on_postgresql() else None
        )
        _add_to_name(connection, name)
        total = connection.execute(select(func.count()).select_from(Task).where(*conditions)).scalar_one()
        yield Snapshot(connection, conditions, layout, total, on_progress, held.close)


def _add_to_name(connection: Connection, name: str) -> None:
    """After the engine's own name, by which a frozen worker's transactions are found and ended."""
    if on_postgresql():
        driver: Any = connection.connection.driver_connection
        set_local(connection, application_name=f"{driver.info.parameter_status('application_name')} {name}")
