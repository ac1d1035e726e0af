from sqlalchemy import Column, ForeignKey, Table, Text

from shared.schema import metadata
from shared.users.tables import User
from taskflow.database.schema import Id

# Which run each `Idempotency-Key` started.
run_keys = Table(
    "service_run_keys",
    metadata,
    Column("user_id", Id, ForeignKey(User.id), primary_key=True),
    Column("key", Text, primary_key=True),
    Column("digest", Text, nullable=False),  # of the job and its arguments
    Column("run_id", Id, nullable=False),  # no foreign key: the ledger is the engine's
)

# Which token with the scope `runs` started each run. No foreign keys: neither kind of id is given out again.
run_starters = Table(
    "service_run_starters",
    metadata,
    Column("run_id", Id, primary_key=True, autoincrement=False),
    Column("token_id", Id, nullable=False),
)
