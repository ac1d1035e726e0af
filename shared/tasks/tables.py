from datetime import datetime

from sqlalchemy import CheckConstraint, ForeignKey, Index, func, literal_column
from sqlalchemy.orm import Mapped, mapped_column

from shared.schema import Base
from shared.users.tables import User
from taskflow import clock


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

    @property
    def updated_at(self) -> datetime:
        return self.changed_at or self.created_at


#: Spelled with literals, exactly as in the index below.
SEARCHED_TEXT = Task.title + literal_column("' '") + func.coalesce(Task.description, literal_column("''"))
#: Of trigrams. Only a PostgreSQL that offers pg_trgm has it, so a migration makes it and no table declares it.
SEARCH_INDEX = "tasks_search_idx"
