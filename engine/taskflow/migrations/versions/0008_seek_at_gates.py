"""Give each question about the runs at gates an index in which it can begin past the old versions"""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

LINE = sa.text(
    "(CASE WHEN (order_key IS NULL) THEN coalesce(rate_key, '') || ' ' || coalesce(keys, '') || ' ' || queue "
    "ELSE '' END)"
)
GATED, AWAITS_LIMIT = sa.text("gate IS NOT NULL AND finished_at IS NULL"), sa.column("awaits_limit", sa.Boolean())
QUEUED, RUNNING = sa.text("state || '' = 'queued'"), sa.text("state || '' = 'running'")
INDEXES: dict[str, tuple[list[str | sa.TextClause], sa.ColumnElement[bool]]] = {
    "taskflow_runs_lines": (
        ["job", "gate", LINE, sa.text("priority DESC"), "run_at", "id", "written_in"],
        sa.and_(GATED, AWAITS_LIMIT, QUEUED),
    ),
    "taskflow_runs_by_gate": (["gate", sa.text("(job || '')"), "written_in"], sa.and_(GATED, ~AWAITS_LIMIT)),
    "taskflow_runs_gated_by_job": (
        ["job", "awaits_limit", "written_in", "run_at"],
        sa.and_(sa.text("gate IS NOT NULL AND written_in >= 0"), sa.or_(QUEUED, sa.and_(RUNNING, ~AWAITS_LIMIT))),
    ),
}


def upgrade() -> None:
    op.drop_index("taskflow_runs_gated", table_name="taskflow_runs")
    for name, (columns, which) in INDEXES.items():
        op.create_index(name, "taskflow_runs", columns, postgresql_where=which, sqlite_where=which)
