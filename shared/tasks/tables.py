from datetime import datetime

from sqlalchemy import CheckConstraint, Column, ForeignKey, Index, Table, Text, func, literal_column
from sqlalchemy.orm import Mapped, mapped_column

from shared.schema import Base, metadata
from shared.users.tables import User
from taskflow import clock
from taskflow.database.schema import Id


class Task(Base):
    __tablename__ = "tasks"
    __table_args__ = (
        CheckConstraint("status IN ('todo', 'in_progress', 'done')", name="status"),
        Index(None, "created_by", "id"),
        Index(None, "assigned_to", "id"),
        Index(None, "assigned_to", "due_at"),
        Index(None, "status", "id"),
        Index(None, "due_at"),
        Index(None, "status", "due_at", "id"),
        Index(None, "created_by", "status", "due_at", "id"),
        Index(None, "assigned_to", "status", "due_at", "id"),
        {"sqlite_autoincrement": True},
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    title: Mapped[str]
    description: Mapped[str | None]
    status: Mapped[str] = mapped_column(default="todo")
    created_by: Mapped[int] = mapped_column(ForeignKey(User.id))
    assigned_to: Mapped[int | None] = mapped_column(ForeignKey(User.id))
    due_at: Mapped[datetime | None]
    created_at: Mapped[datetime] = mapped_column(default=clock.now)
    #: None until its first change.
    changed_at: Mapped[datetime | None] = mapped_column(onupdate=clock.now)
    #: The assignee and the due time with which a daily reminder last listed it.
    reminded_user: Mapped[int | None]
    reminded_due: Mapped[datetime | None]
    remind_at: Mapped[datetime | None]
    #: The run that waits for `remind_at`, or has.
    reminder_run: Mapped[int | None]
    repeat: Mapped[str | None]
    #: The due time of the first task in its series. None in that one.
    repeat_from: Mapped[datetime | None]
    #: By how many seconds on the creator's clock its series' reminders precede their tasks. None where that was set.
    repeat_lead: Mapped[int | None]
    #: The task that finishing it has made. No foreign key: if that is deleted, no other is made.
    next_id: Mapped[int | None]

    @property
    def updated_at(self) -> datetime:
        return self.changed_at or self.created_at


# What waits for a mail. No foreign keys: a row lasts only until then, and the mail looks each task up anew.
notices = Table(
    "service_notices",
    metadata,
    Column("id", Id, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("user_id", Id, nullable=False),
    Column("sender_id", Id, nullable=False),
    Column("task_id", Id, nullable=False),
    Index(None, "user_id", "kind"),
)

#: Spelled with literals, exactly as in the index below.
SEARCHED_TEXT = Task.title + literal_column("' '") + func.coalesce(Task.description, literal_column("''"))
#: Of trigrams. Only a PostgreSQL that offers pg_trgm has it, so a migration makes it and no table declares it.
SEARCH_INDEX = "tasks_search_idx"
