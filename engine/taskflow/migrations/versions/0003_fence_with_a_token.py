"""Fence with a token, and give columns to the states that `cause` held"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"
RUNS = "taskflow_runs"


def upgrade() -> None:
    only_running = sa.CheckConstraint(
        "NOT prefetched OR state = 'running'", name=op.f("taskflow_runs_prefetched_check")
    )
    op.add_column(RUNS, sa.Column("token", sa.Integer(), server_default="0", nullable=False))
    op.add_column(RUNS, sa.Column("prefetched", sa.Boolean(), only_running, server_default=sa.false(), nullable=False))
    op.add_column(RUNS, sa.Column("awaits_result", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.alter_column("taskflow_stopping", "attempt", new_column_name="token")
    op.execute(
        f"UPDATE {RUNS} SET prefetched = true, attempt = 0, cause = NULL WHERE state = 'running' AND cause = 'ahead'"
    )
    op.execute(f"UPDATE {RUNS} SET awaits_result = true, cause = NULL WHERE cause = 'returning'")
