"""What is known of each job's runs in sum, which outlasts the runs themselves."""

from sqlalchemy import JSON, BigInteger, CheckConstraint, Column, Identity, Index, Integer, Table, Text

from taskflow.database.schema import Id, Instant, metadata

# How many runs of a job ended in a stretch of time: in each state, and with each length of wait and of run.
tallies = Table(
    "taskflow_tallies",
    metadata,
    # The stretch, in seconds and from the epoch. Both are 0 for all time.
    Column("width", Integer, primary_key=True),
    Column("job", Text, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("measure", Text, primary_key=True),  # a state, "failed attempt", "wait" or "run"
    Column("bound", BigInteger, primary_key=True),  # for a length, the milliseconds that its bucket reaches up to
    Column("runs", BigInteger, nullable=False),
    # Their lengths in sum, and the extremes.
    Column("milliseconds", BigInteger, nullable=False),
    Column("shortest", BigInteger, nullable=False),
    Column("longest", BigInteger, nullable=False),
)

# One row, which says how far the tallies reach.
tally_mark = Table(
    "taskflow_tally_mark",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("tallied_until", Instant, nullable=False),
    # No run can still turn out to have ended by this time.
    Column("settled_until", Instant, nullable=False),
    # The same will hold for this one, once these transactions are over.
    Column("settling_until", Instant, nullable=False),
    Column("writers", JSON, nullable=False),
    CheckConstraint("id = 1", name="one_row"),
)

# The ends of runs, and their failed attempts, that were deleted or retried before the tallies had reached them.
kept_endings = Table(
    "taskflow_kept_endings",
    metadata,
    Column("id", Id, Identity(), primary_key=True),  # a replicated table needs a key for its deletes
    Column("job", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("run_at", Instant, nullable=False),
    Column("started_at", Instant),
    Column("finished_at", Instant, nullable=False),
    Index(None, "finished_at"),
)
