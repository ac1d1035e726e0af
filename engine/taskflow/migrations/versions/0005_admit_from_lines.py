"""Keep order keys, fair keys and shared limits, and sum up the starts under a rate"""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

GATED = sa.text("gate IS NOT NULL AND finished_at IS NULL")
KEEPS_ORDER = sa.text("order_key IS NOT NULL AND (finished_at IS NULL OR state = 'failed')")
LINE = sa.text(
    "(CASE WHEN (order_key IS NULL) THEN coalesce(rate_key, '') || ' ' || coalesce(keys, '') || ' ' || queue "
    "ELSE '' END)"
)


def upgrade() -> None:
    op.add_column("taskflow_runs", sa.Column("keys", sa.Text(), nullable=True))
    op.add_column("taskflow_runs", sa.Column("order_key", sa.Text(), nullable=True))
    op.add_column("taskflow_runs", sa.Column("has_turn", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.drop_index("taskflow_runs_gated", table_name="taskflow_runs")
    in_lines: list[str | sa.TextClause] = [
        "job",
        "awaits_limit",
        "gate",
        LINE,
        sa.text("priority DESC"),
        "run_at",
        "id",
    ]
    op.create_index("taskflow_runs_gated", "taskflow_runs", in_lines, postgresql_where=GATED, sqlite_where=GATED)
    op.create_index(
        "taskflow_runs_ordered",
        "taskflow_runs",
        ["job", "order_key", sa.text("has_turn DESC"), "id"],
        postgresql_where=KEEPS_ORDER,
        sqlite_where=KEEPS_ORDER,
    )
    op.add_column("taskflow_starts", sa.Column("summed", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.drop_index("taskflow_starts_job_counts_until_idx", table_name="taskflow_starts")
    op.create_index("taskflow_starts_job_summed_counts_until_idx", "taskflow_starts", ["job", "summed", "counts_until"])
    op.create_table(
        "taskflow_keys",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("starts", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("postponed_until", sa.DateTime(timezone=True), nullable=True),
        sa.Column("last_turn", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("name", "key", name="taskflow_keys_pkey"),
    )
    op.create_table(
        "taskflow_limits",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("jobs", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("paused_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("concurrency", sa.Integer(), nullable=True),
        sa.Column("rate", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("name", name="taskflow_limits_pkey"),
    )
