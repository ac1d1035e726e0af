from sqlalchemy import Boolean, Column, Float, ForeignKey, Index, Integer, Table, Text, false

from taskflow.database.schema import Id, Instant, metadata
from taskflow.ledger.tables import runs

entries = Table(
    "taskflow_entries",
    metadata,
    Column("name", Text, primary_key=True),
    Column("timing", Text, nullable=False),
    Column("command", Text),  # sealed; only an entry made by `schedule:add` has one
    Column("expires_seconds", Float),  # likewise
    Column("owner", Text),  # the lease of the beat whose definition this is
    Column("since", Instant, nullable=False),  # when this timing took effect
    # The cursor: every slot up to here has a run, or a row that says why not.
    Column("planned_until", Instant, nullable=False),
    Column("next_slot", Instant),
    Column("last_skip", Id),  # the row of skips that the next like skip extends
    Index(None, "next_slot"),
)

# One row for each attempt that owes output files.
output_receipts = Table(
    "taskflow_output_receipts",
    metadata,
    Column("run_id", Id, ForeignKey(runs.c.id, ondelete="CASCADE"), primary_key=True),
    Column("attempt", Integer, primary_key=True),
    Column("settled", Boolean, nullable=False, server_default=false()),
    Column("problem", Text),  # why a file was not written
)
