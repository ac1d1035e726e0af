"""Key every table, note misfits and quarantines on runs, and let an added entry expire"""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    # In the order in which beats and workers lock them, since some may still be at work.
    op.add_column("taskflow_entries", sa.Column("expires_seconds", sa.Float(), nullable=True))
    op.add_column("taskflow_runs", sa.Column("misfits", sa.Text(), nullable=True))
    op.add_column("taskflow_runs", sa.Column("quarantined", sa.Boolean(), server_default=sa.false(), nullable=False))
    for name in ("taskflow_starts", "taskflow_kept_endings"):
        with op.batch_alter_table(name) as table:
            kind = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
            table.add_column(sa.Column("id", kind, sa.Identity(), nullable=False))
            table.create_primary_key(f"{name}_pkey", ["id"])
    op.add_column("taskflow_starts", sa.Column("claim", sa.Text(), nullable=True))
