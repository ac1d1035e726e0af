"""Note which suspects are in quarantine"""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("taskflow_runs", sa.Column("quarantined", sa.Boolean(), server_default=sa.false(), nullable=False))
