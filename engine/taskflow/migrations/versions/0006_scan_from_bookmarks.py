"""Note the transaction that has written each run, and have the busy tables vacuumed sooner"""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

LINE = sa.text(
    "(CASE WHEN (order_key IS NULL) THEN coalesce(rate_key, '') || ' ' || coalesce(keys, '') || ' ' || queue "
    "ELSE '' END)"
)
INDEXES: dict[str, tuple[list[str | sa.TextClause], str]] = {
    "taskflow_runs_gated": (
        ["job", "awaits_limit", "gate", LINE, sa.text("priority DESC"), "run_at", "id", "written_in"],
        "gate IS NOT NULL AND finished_at IS NULL",
    ),
    "taskflow_runs_ordered": (
        ["job", "order_key", sa.text("has_turn DESC"), "id", "written_in"],
        "order_key IS NOT NULL AND (finished_at IS NULL OR state = 'failed')",
    ),
    "taskflow_runs_written": (["written_in"], "state IN ('queued', 'suspended') AND written_in > 0"),
    "taskflow_runs_misfits": (["id"], "misfits IS NOT NULL AND finished_at IS NULL"),
}
# The defaults wait until a fifth of a table is dead, though most of these is history that never changes. They may also
# skip the indexes, where a queue's old versions cost most, and lock the table to shorten its file.
VACUUM = (
    "autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 5000, autovacuum_vacuum_cost_limit = 2000, "
    "vacuum_index_cleanup = true, vacuum_truncate = false"
)


def upgrade() -> None:
    op.add_column("taskflow_runs", sa.Column("written_in", sa.BigInteger(), server_default="0", nullable=False))
    for name in ("taskflow_runs_gated", "taskflow_runs_ordered"):
        op.drop_index(name, table_name="taskflow_runs")
    for name, (columns, which) in INDEXES.items():
        op.create_index(name, "taskflow_runs", columns, postgresql_where=sa.text(which), sqlite_where=sa.text(which))
    if op.get_context().dialect.name == "postgresql":
        # Only now, since a default that differs from row to row would have the table rewritten.
        this_transaction = sa.text("CAST(CAST(pg_current_xact_id() AS TEXT) AS BIGINT)")
        op.alter_column("taskflow_runs", "written_in", server_default=this_transaction)
        for table in ("taskflow_runs", "taskflow_starts"):
            op.execute(f"ALTER TABLE {table} SET ({VACUUM})")
