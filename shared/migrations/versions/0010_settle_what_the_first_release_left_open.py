"""Settle what the first release left open: entries' names in runs, what exports hold, and whether it is deployed"""

import sqlalchemy as sa
from alembic import op

from shared.migrations.entry_arguments import rename_in_arguments
from shared.migrations.export_contents import record_contents

revision = "0010"
down_revision = "0009"

_REAL_ACCOUNT = """SELECT 1 FROM users WHERE email NOT LIKE 'demo%@example.com'
    AND NOT (name = 'Demo Admin' AND email = 'admin@example.com') LIMIT 1"""


def upgrade() -> None:
    # These two may take a while, so they come before the statements that lock a table.
    rename_in_arguments(op.get_bind())
    record_contents(op.get_bind())
    _give_it_a_mark()
    op.drop_column("users", "unreminded_from")


def _give_it_a_mark() -> None:
    """A deployment overwrites it. An upgrade by a local process is not someone's word that real data may be erased."""
    with op.batch_alter_table("service_environment") as environment:
        environment.alter_column("deployed", existing_type=sa.Boolean(), nullable=True)
    if not op.get_bind().scalar(sa.text("SELECT 1 FROM service_environment")):
        deployed = "NULL" if op.get_bind().scalar(sa.text(_REAL_ACCOUNT)) else "false"
        op.execute(f"INSERT INTO service_environment (id, deployed) VALUES (1, {deployed})")
