"""Record which token started a run, who paused a recurring export, and which tasks a reminder has listed"""

from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
from alembic import op

from taskflow.database.schema import Instant

revision = "0009"
down_revision = "0008"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    # Nothing says which token started an earlier run, so no token gets one.
    op.create_table(
        "service_run_starters",
        sa.Column("run_id", _ID, autoincrement=False, nullable=False),
        sa.Column("token_id", _ID, nullable=False),
        sa.PrimaryKeyConstraint("run_id", name=op.f("service_run_starters_pkey")),
    )
    _give_owners_their_pauses()
    op.add_column("tasks", sa.Column("reminded_user", _ID, nullable=True))
    op.add_column("tasks", sa.Column("reminded_due", sa.DateTime(timezone=True), nullable=True))
    _mark_what_reminders_have_covered()


def _give_owners_their_pauses() -> None:
    """Nothing says who paused one, so it counts as paused by both, and neither starts what the other stopped."""
    op.execute(
        "INSERT INTO taskflow_switches (name, since) "
        "SELECT 'owner:export-schedule:' || schedule.id, pause.since FROM service_export_schedules AS schedule "
        "JOIN taskflow_switches AS pause ON pause.name = 'entry:export-schedule:' || schedule.id"
    )


def _mark_what_reminders_have_covered() -> None:
    """Not a task that came after its assignee's last mail, unless it fell due so long ago that it is only backlog."""
    times = ("due_at", "created_at", "changed_at", "reminded_due")
    others = ("assigned_to", "status", "reminded_user")
    tasks = sa.table("tasks", *map(sa.column, others), *(sa.column(name, Instant) for name in times))
    users = sa.table("users", sa.column("id"), sa.column("reminded_at", Instant), sa.column("unreminded_from", Instant))
    was_reached = users.c.unreminded_from.is_(None) | (tasks.c.due_at < users.c.unreminded_from)
    was_there = sa.func.coalesce(tasks.c.changed_at, tasks.c.created_at) <= users.c.reminded_at
    is_old = tasks.c.due_at < datetime.now(UTC) - timedelta(days=2)
    covered = (users.c.id == tasks.c.assigned_to, tasks.c.status != "done", was_reached, was_there | is_old)
    marks = {"reminded_user": tasks.c.assigned_to, "reminded_due": tasks.c.due_at}
    op.execute(tasks.update().where(*covered).values(marks))
