"""Record which token started a run, who paused a recurring export, and which tasks a reminder has listed"""

import sqlalchemy as sa
from alembic import op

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
