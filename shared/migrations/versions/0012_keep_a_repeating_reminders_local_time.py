"""Keep a repeating task's reminder at its local time"""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.add_column(
        "tasks", sa.Column("repeat_lead", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=True)
    )
