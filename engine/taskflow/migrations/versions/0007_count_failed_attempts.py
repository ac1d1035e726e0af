"""Find the attempts that have failed since a time"""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

FAILED = sa.text("ending IN ('failed', 'failed for good', 'lost')")


def upgrade() -> None:
    op.create_index(
        "taskflow_attempts_failed", "taskflow_attempts", ["finished_at"], postgresql_where=FAILED, sqlite_where=FAILED
    )
