"""What a workflow has done so far, and what it has been told. Columns marked "sealed" are encrypted."""

from enum import StrEnum

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    ForeignKey,
    Index,
    Integer,
    Table,
    Text,
    UniqueConstraint,
    false,
    literal_column,
)

from taskflow.database.schema import Id, Instant, metadata, where
from taskflow.ledger.tables import runs


class Kind(StrEnum):
    STEP = "step"
    COMMIT = "commit"
    CURSOR = "cursor"
    GATHER = "gather"
    SLEEP = "sleep"
    SIGNAL = "signal"
    ANY_SIGNAL = "any signal"
    UNDO = "undo"


#: The kinds that do something, and must not be repeated or built upon wrongly.
ACTS = (Kind.STEP, Kind.COMMIT, Kind.GATHER)
SIGNAL_WAITS = (Kind.SIGNAL, Kind.ANY_SIGNAL)

steps = Table(
    "taskflow_steps",
    metadata,
    Column("id", Id, primary_key=True),
    Column("run_id", Id, ForeignKey(runs.c.id, ondelete="CASCADE"), nullable=False),
    Column("name", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("origin", Text),  # sealed: where the code named it, what it called, and digests of the arguments
    Column("secrets", Text),  # sealed: those among its arguments, to mask wherever they turn up
    # Its place in the run's history. A cursor, and a step inside another, take none.
    Column("position", Id),  # the order in which the workflow learnt of the steps' ends
    Column("after", Id, nullable=False),  # the latest position when the code got to this one, or 0
    Column("timers", Integer, nullable=False, server_default="0"),  # how many of asyncio's fired in the meantime
    # How it ended.
    Column("value", Text),  # sealed. For a gather, how its parts had ended when the workflow went on
    Column("error", Text),  # sealed: why the workflow cannot go on from it
    Column("raised", Text),  # sealed: what its function raised. That stands only once the step has finished
    Column("failures", Integer, nullable=False, server_default="0"),
    Column("cancelled", Boolean, nullable=False, server_default=false()),  # by the workflow's own code
    Column("to_blame", Boolean, nullable=False, server_default=false()),  # the run failed with its failure
    # What it waits for.
    Column("allows_failures", Boolean, nullable=False, server_default=false()),
    Column("signals", JSON(none_as_null=True)),  # any of these names, or else its own
    Column("awaited", Boolean, nullable=False, server_default=false()),  # it wakes a run that is `gathering` another
    Column("undo", JSON(none_as_null=True)),  # the run to queue, in the form of a hook
    Column("started_at", Instant, nullable=False),
    Column("until", Instant),  # the end of a sleep, of the wait for a signal, or of a backoff
    Column("finished_at", Instant),
    UniqueConstraint("run_id", "name"),
    sqlite_autoincrement=True,
)
OPEN = steps.c.finished_at.is_(None)
AWAITED = steps.c.awaited == literal_column("true")
IS_UNDO = steps.c.undo.is_not(None)
Index("taskflow_steps_awaited", steps.c.run_id, **where(AWAITED))
Index("taskflow_steps_undos", steps.c.run_id, steps.c.id, **where(IS_UNDO))

signals = Table(
    "taskflow_signals",
    metadata,
    Column("run_id", Id, ForeignKey(runs.c.id, ondelete="CASCADE"), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),  # sealed
    Column("sent_at", Instant, nullable=False),
)
