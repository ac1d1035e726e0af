"""What admission keeps beside the runs. A job's own limits go by its name, and a shared one by `shared_name`."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Identity, Index, Integer, Table, Text, false

from taskflow.database.schema import Id, Instant, metadata


def shared_name(limit: str) -> str:
    return f"limit {limit}"  # no job's name has a space


# The recent starts under each rate.
starts = Table(
    "taskflow_starts",
    metadata,
    Column("id", Id, Identity(), primary_key=True),  # a replicated table needs a key for its deletes
    Column("job", Text, nullable=False),  # or a shared limit
    Column("rate_key", Text),
    Column("counts_until", Instant, nullable=False),
    Column("claim", Text),  # its run's id and token, by which it is taken back if the run does not start
    Column("summed", Boolean, nullable=False, server_default=false()),  # is a part of its key's `starts`
    Index(None, "job", "summed", "counts_until"),
)

# One row for each key of which there is something to remember.
keys = Table(
    "taskflow_keys",
    metadata,
    Column("name", Text, primary_key=True),
    Column("key", Text, primary_key=True),  # empty for the whole limit
    Column("starts", BigInteger, nullable=False, server_default="0"),
    Column("postponed_until", Instant),
    Column("last_turn", Text),  # where the key is a queue and a priority: the fair key that was served last
)

# The shared limits that have been used, or that an operator has changed.
limits = Table(
    "taskflow_limits",
    metadata,
    Column("name", Text, primary_key=True),
    Column("jobs", JSON(none_as_null=True)),  # that have been admitted under it, by any worker's code
    Column("paused_at", Instant),
    # In place of what the code says.
    Column("concurrency", Integer),
    Column("rate", Text),
)
