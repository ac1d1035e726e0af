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
    _give_owners_their_pauses()


def _give_owners_their_pauses() -> None:
    """Nothing says who paused one, so it counts as paused by both, and neither starts what the other stopped."""
    op.execute(
        "INSERT INTO taskflow_switches (name, since) "
        "SELECT 'owner:export-schedule:' || schedule.id, pause.since FROM service_export_schedules AS schedule "
        "JOIN taskflow_switches AS pause ON pause.name = 'entry:export-schedule:' || schedule.id"
    )
