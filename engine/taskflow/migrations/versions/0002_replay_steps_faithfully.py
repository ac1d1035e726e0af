"""Replay steps faithfully"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"
STEPS = "taskflow_steps"


def upgrade() -> None:
    op.add_column(STEPS, sa.Column("secrets", sa.Text(), nullable=True))
    op.add_column(STEPS, sa.Column("position", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=True))
    for name in ("timers", "failures"):
        op.add_column(STEPS, sa.Column(name, sa.Integer(), server_default="0", nullable=False))
    for name in ("cancelled", "awaited"):
        op.add_column(STEPS, sa.Column(name, sa.Boolean(), server_default=sa.false(), nullable=False))
    for name in ("signals", "undo"):
        op.add_column(STEPS, sa.Column(name, sa.JSON(none_as_null=True), nullable=True))
    # `after` has held ids, so as positions they keep its meaning.
    op.execute(f"UPDATE {STEPS} SET position = id WHERE finished_at IS NOT NULL AND kind <> 'cursor'")
    _partial_index("taskflow_steps_awaited", ["run_id"], "awaited = true")
    _partial_index("taskflow_steps_undos", ["run_id", "id"], "undo IS NOT NULL")


def _partial_index(name: str, columns: list[str], condition: str) -> None:
    op.create_index(name, STEPS, columns, postgresql_where=sa.text(condition), sqlite_where=sa.text(condition))
