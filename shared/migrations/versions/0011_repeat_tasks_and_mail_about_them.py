"""Let tasks repeat and have reminders of their own, and tell people what they are assigned"""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    # No statement here reads or rewrites a table's rows.
    op.add_column("users", sa.Column("assignment_mail", sa.Boolean(), server_default=sa.text("true"), nullable=False))
    op.add_column("tasks", sa.Column("remind_at", sa.DateTime(timezone=True), nullable=True))
    op.add_column("tasks", sa.Column("reminder_run", _ID, nullable=True))
    op.add_column("tasks", sa.Column("repeat", sa.Text(), nullable=True))
    op.add_column("tasks", sa.Column("repeat_from", sa.DateTime(timezone=True), nullable=True))
    op.add_column("tasks", sa.Column("repeat_lead", _ID, nullable=True))
    op.add_column("tasks", sa.Column("next_id", _ID, nullable=True))
    op.create_table(
        "service_notices",
        sa.Column("id", _ID, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("user_id", _ID, nullable=False),
        sa.Column("sender_id", _ID, nullable=False),
        sa.Column("task_id", _ID, nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("service_notices_pkey")),
    )
    op.create_index(op.f("service_notices_user_id_kind_idx"), "service_notices", ["user_id", "kind"])
