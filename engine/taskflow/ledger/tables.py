"""The ledger's tables. Columns marked "sealed" are encrypted with the installation's key."""

from enum import StrEnum
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    ColumnElement,
    Float,
    ForeignKey,
    FromClause,
    Grouping,
    Index,
    Integer,
    SmallInteger,
    Table,
    Text,
    case,
    cast,
    false,
    func,
    literal_column,
    select,
)

from taskflow.database.schema import Id, Instant, metadata, unindexed, where
from taskflow.database.snapshots import THIS_TRANSACTION

QUEUED, RUNNING, SUSPENDED = LIVE_STATES = ("queued", "running", "suspended")
DONE, FAILED, SKIPPED, CANCELLED = "done", "failed", "skipped", "cancelled"
STATES = (*LIVE_STATES, DONE, FAILED, SKIPPED, CANCELLED)


class Cause(StrEnum):
    TIMEOUT = "timeout"
    LOST = "lost"
    #: It passed its `max_memory`, or raised MemoryError.
    MEMORY = "memory"
    MISSED = "missed"
    EXPIRED = "expired"
    #: It was cancelled along with the run that it is a part of.
    PARENT = "parent"
    #: It is suspended because a new step may be a recorded one under another name.
    RENAMED = "renamed"
    #: It is suspended because it cannot go on as its earlier passes did.
    HELD = "held"
    #: It is queued, and a worker has found that its arguments do not fit that worker's code.
    MISFIT = "misfit"
    #: It is an undo, and is suspended until its turn.
    UNDO = "undo"
    #: It is done, but its result was not kept.
    NO_RESULT = "no result"
    #: Its job skipped it, and a backfill has since given its slot to another run.
    BACKFILLED = "backfilled"


#: A workflow that is suspended with one of these waits for a deploy, a key or an operator.
HOLDS = (Cause.HELD, Cause.RENAMED)


def _flag(name: str) -> Column[bool]:
    return Column(name, Boolean, nullable=False, server_default=false())


runs = Table(
    "taskflow_runs",
    metadata,
    Column("id", Id, primary_key=True),
    # What was asked for. The policy is stored too, so a worker that lacks the job can still rescue it.
    Column("job", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("arguments", Text),  # sealed
    Column("tries", Integer, nullable=False, server_default="1"),
    Column("backoff", JSON(none_as_null=True)),
    Column("timeout", Float),
    Column("hooks", JSON(none_as_null=True)),
    Column("unique_key", Text),
    Column("debounce_key", Text),
    Column("latest_at", Instant),  # how far debouncing may put it off
    Column("expires_at", Instant),  # it does not start after this
    Column("priority", SmallInteger, nullable=False, server_default="0"),
    Column("message_options", Text),  # sealed: what Dramatiq middleware added as it was dispatched
    Column("rate_key", Text),  # runs with the same job and rate key share its rate
    Column("gate", Text),  # runs with the same job and gate share a limit
    Column("keys", Text),  # its fair key and its shared limits, as `run_keys.py` spells them
    Column("order_key", Text),  # runs with the same job and order key go one at a time
    _flag("in_turn"),  # waits for the earlier runs of its entry
    _flag("caught_up"),  # makes up for a slot that no beat saw in time
    _flag("needs_entry"),  # its entry's conditions and before hooks have yet to run
    _flag("in_maintenance"),  # starts even in maintenance mode
    # Who asked.
    Column("request_id", Text),
    Column("trace", Text),  # the span that its attempts belong to
    Column("parent_id", Id),  # the run that dispatched it
    Column("step_id", Id),  # for a part, the step of its parent that gathers it. With `hook_of`, the undo step
    Column("hook_of", Id),  # the run whose end queued it
    Column("schedule", Text),
    Column("slot", Instant),
    # A series of skipped slots is one row: it reaches from `slot` to `last_slot`.
    Column("last_slot", Instant),
    Column("slots", BigInteger),
    Column("blocked_by", Id),  # the run that they were skipped for. For an undo, the one before it
    # Where it stands.
    Column("state", Text, nullable=False, server_default=QUEUED),
    _flag("awaits_limit"),  # has yet to pass its gate, or is in a batch whose first run has
    _flag("has_turn"),  # has been admitted as the head of its order key, and stays that
    _flag("may_overlap"),  # no longer blocks the other runs of its entry
    _flag("suspect"),  # has lost a worker, and may be what killed it
    _flag("quarantined"),  # a suspect that has been lost with a whole host, and starts beside no other suspect
    Column("misfits", Text),  # the shapes of its job's signature that its arguments are known not to fit
    Column("gathering", Id),  # while suspended, the step whose parts it waits for. With none, it wakes at `run_at`
    Column("token", Integer, nullable=False, server_default="0"),  # the fence: each claim raises it
    Column("attempt", Integer, nullable=False, server_default="0"),
    _flag("prefetched"),  # claimed ahead of a free thread. `attempt` counts it once it is known to have started
    _flag("awaits_result"),  # done through `completing()`, and its function has yet to return
    Column("failures", Integer, nullable=False, server_default="0"),
    Column("worker", Text),
    Column("reason", Text),  # for people
    Column("cause", Text),  # for code: a `Cause`, where one applies
    Column("error", Text),  # sealed: an exception's text may quote the arguments
    Column("output", Text),  # sealed
    Column("result", Text),  # sealed
    Column("progress", BigInteger),
    Column("progress_of", BigInteger),
    Column("created_at", Instant, nullable=False),
    Column("run_at", Instant, nullable=False),
    Column("started_at", Instant),
    Column("finished_at", Instant),
    Column("written_in", BigInteger, nullable=False, server_default=THIS_TRANSACTION, onupdate=THIS_TRANSACTION),
    CheckConstraint(f"state IN {STATES}", name="state"),
    CheckConstraint(f"(state IN {LIVE_STATES}) = (finished_at IS NULL)", name="finished"),
    CheckConstraint("state <> 'running' OR worker IS NOT NULL", name="worker"),
    CheckConstraint("state IN ('queued', 'running', 'done') OR reason IS NOT NULL", name="reason"),
    CheckConstraint("NOT awaits_limit OR gate IS NOT NULL", name="awaits_limit"),
    CheckConstraint("NOT prefetched OR state = 'running'", name="prefetched"),
    sqlite_autoincrement=True,
)


def state_is(state: str) -> ColumnElement[bool]:
    """Compare with a literal: neither database uses a partial index for a bound value."""
    return runs.c.state == _literal(state)


def state_guard(state: str) -> ColumnElement[bool]:
    """The state as a guard on rows that another index is to find."""
    return unindexed(runs.c.state) == _literal(state)


def ended_as(state: str) -> ColumnElement[bool]:
    """The state implies a finish, but saying so names the index to use."""
    return state_is(state) & runs.c.finished_at.is_not(None)


def _literal(state: str) -> ColumnElement[Any]:
    return literal_column(f"'{STATES[STATES.index(state)]}'", Text)


def line_of(run: FromClause) -> ColumnElement[str]:
    """Equal for the runs at a gate that wait in one line. Those with an order key have lines of their own."""
    nothing, space = (literal_column(each, Text) for each in ("''", "' '"))
    keys = func.coalesce(run.c.rate_key, nothing) + space + func.coalesce(run.c["keys"], nothing) + space + run.c.queue
    return Grouping(case((run.c.order_key.is_(None), keys), else_=nothing))


def is_in_line(run: FromClause) -> ColumnElement[bool]:
    """True of the runs that wait at a gate. A suspended run awaits its limit too, and so does a batch's member."""
    gated = run.c.gate.is_not(None) & run.c.finished_at.is_(None)
    return gated & run.c.awaits_limit & (unindexed(run.c.state) == _literal(QUEUED))


def keeps_order(run: FromClause) -> ColumnElement[bool]:
    """True of the runs of order keys that others may have to wait for."""
    return run.c.order_key.is_not(None) & (run.c.finished_at.is_(None) | (run.c.state == _literal(FAILED)))


LIVE = runs.c.finished_at.is_(None)
#: The number of its latest attempt that may have started.
ATTEMPT = (runs.c.attempt + cast(runs.c.prefetched, Integer)).label("attempt")
#: At most one such run exists for each (schedule, slot).
TAKES_SLOT = runs.c.slot.is_not(None) & (runs.c.state != _literal(SKIPPED))
#: The other runs of entries: skipped slots, and triggered runs.
TAKES_NO_SLOT = runs.c.schedule.is_not(None) & (runs.c.slot.is_(None) | state_is(SKIPPED))
IS_SUSPECT = (runs.c.suspect == literal_column("true")) & LIVE
MAY_EXPIRE = runs.c.expires_at.is_not(None) & LIVE
GATED = runs.c.gate.is_not(None) & LIVE
PAST_ITS_GATE = GATED & ~runs.c.awaits_limit
#: The runs that are in line or past their gates, for a question about all of a job's. Spelled so that no question
#: about one gate fits its index, nor it theirs.
GATED_BY_JOB = (
    runs.c.gate.is_not(None)
    & (runs.c.written_in >= literal_column("0"))
    & (state_guard(QUEUED) | (state_guard(RUNNING) & ~runs.c.awaits_limit))
)
MISFITS = runs.c.misfits.is_not(None) & LIVE
#: Spelled so that its index fits no other question.
WAITS = runs.c.state.in_([_literal(QUEUED), _literal(SUSPENDED)]) & (runs.c.written_in > literal_column("0"))
#: For a write that leaves a run where it is, which then needs no new entry in any index.
IN_PLACE = {"written_in": runs.c.written_in}
HOLDS_KEY = runs.c.unique_key.is_not(None) & LIVE
DEBOUNCED = runs.c.debounce_key.is_not(None)
#: Only a run that has never started holds its debounce key, so a retry cannot collide with its successor.
TAKES_NEWER_ARGUMENTS = DEBOUNCED & state_is(QUEUED) & (runs.c.attempt == literal_column("0"))

Index(
    "taskflow_runs_waiting",
    *(runs.c.queue, runs.c.priority, runs.c.awaits_limit, runs.c.run_at, runs.c.id),
    **where(state_is(QUEUED)),
)
Index("taskflow_runs_running", runs.c.worker, **where(state_is(RUNNING)))
Index("taskflow_runs_ended", runs.c.state, runs.c.finished_at, **where(runs.c.finished_at.is_not(None)))
Index("taskflow_runs_suspect", runs.c.run_at, **where(IS_SUSPECT))
Index(
    "taskflow_runs_lines",
    *(runs.c.job, runs.c.gate, line_of(runs), runs.c.priority.desc(), runs.c.run_at, runs.c.id, runs.c.written_in),
    **where(is_in_line(runs)),
)
Index("taskflow_runs_by_gate", runs.c.gate, Grouping(unindexed(runs.c.job)), runs.c.written_in, **where(PAST_ITS_GATE))
Index("taskflow_runs_gated_by_job", *runs.c["job", "awaits_limit", "written_in", "run_at"], **where(GATED_BY_JOB))
Index(
    "taskflow_runs_ordered",
    *(runs.c.job, runs.c.order_key, runs.c.has_turn.desc(), runs.c.id, runs.c.written_in),
    **where(keeps_order(runs)),
)
Index("taskflow_runs_written", runs.c.written_in, **where(WAITS))
Index("taskflow_runs_misfits", runs.c.id, **where(MISFITS))
Index("taskflow_runs_unique", runs.c.job, runs.c.unique_key, unique=True, **where(HOLDS_KEY))
Index("taskflow_runs_debounced", runs.c.job, runs.c.debounce_key, unique=True, **where(TAKES_NEWER_ARGUMENTS))
Index("taskflow_runs_of_debounce", runs.c.job, runs.c.debounce_key, runs.c.id, **where(DEBOUNCED & LIVE))
Index("taskflow_runs_expiring", runs.c.expires_at, **where(MAY_EXPIRE))
Index("taskflow_runs_slot", runs.c.schedule, runs.c.slot, unique=True, **where(TAKES_SLOT))
Index("taskflow_runs_of_job", runs.c.job, runs.c.id)
Index("taskflow_runs_of_entry", runs.c.schedule, runs.c.id, **where(runs.c.schedule.is_not(None)))
Index("taskflow_runs_of_request", runs.c.request_id, **where(runs.c.request_id.is_not(None)))
Index("taskflow_runs_of_unique_key", runs.c.unique_key, runs.c.id, **where(runs.c.unique_key.is_not(None)))
Index(
    "taskflow_runs_live_of_entry",
    *(runs.c.schedule, runs.c.awaits_limit, runs.c.slot, runs.c.id),
    **where(runs.c.schedule.is_not(None) & LIVE),
)
Index("taskflow_runs_without_slot", runs.c.schedule, runs.c.slot, runs.c.id, **where(TAKES_NO_SLOT))
Index("taskflow_runs_of_parent", runs.c.parent_id, **where(runs.c.parent_id.is_not(None)))
Index("taskflow_runs_suspended", runs.c.gathering, runs.c.run_at, **where(state_is(SUSPENDED)))
Index("taskflow_runs_parts", runs.c.step_id, runs.c.id, **where(runs.c.step_id.is_not(None)))
Index("taskflow_runs_live_parts", runs.c.step_id, runs.c.id, **where(runs.c.step_id.is_not(None) & LIVE))
Index("taskflow_runs_hooks", runs.c.hook_of, **where(runs.c.hook_of.is_not(None)))

# The attempts that did not succeed. The one that is running or did succeed is in the run's own row,
# which spares the usual run an insert.
attempts = Table(
    "taskflow_attempts",
    metadata,
    Column("run_id", Id, ForeignKey(runs.c.id, ondelete="CASCADE"), primary_key=True),
    Column("attempt", Integer, primary_key=True),
    Column("worker", Text, nullable=False),
    Column("ending", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("cause", Text),
    Column("error", Text),  # sealed
    Column("traceback", Text),  # sealed
    Column("output", Text),  # sealed
    Column("started_at", Instant, nullable=False),
    Column("finished_at", Instant, nullable=False),
)
ATTEMPT_FAILED = attempts.c.ending.in_([literal_column(f"'{each}'") for each in ("failed", "failed for good", "lost")])
Index("taskflow_attempts_failed", attempts.c.finished_at, **where(ATTEMPT_FAILED))

tags = Table(
    "taskflow_tags",
    metadata,
    Column("tag", Text, primary_key=True),
    Column("run_id", Id, ForeignKey(runs.c.id, ondelete="CASCADE"), primary_key=True),
    Index(None, "run_id"),
)

# One row for each living worker process, beat, or process that executes a run itself.
leases = Table(
    "taskflow_leases",
    metadata,
    Column("id", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("connection_name", Text, nullable=False),
    Column("details", JSON, nullable=False),
    Column("started_at", Instant, nullable=False),
    Column("renewed_at", Instant, nullable=False),
    Column("expires_at", Instant, nullable=False),
    # Set once the process is known to be gone, as in `Verdict`. Otherwise it has only been silent.
    Column("verdict", Text),
    _flag("blameless"),
)

# The attempts that are over in the ledger while their thread goes on. Each counts against its run's limits and
# holds back its retry, until the thread has stopped or its process's lease is gone.
stopping = Table(
    "taskflow_stopping",
    metadata,
    Column("run_id", Id, ForeignKey(runs.c.id, ondelete="CASCADE"), primary_key=True),
    Column("token", Integer, primary_key=True),
    Column("worker", Text, ForeignKey(leases.c.id, ondelete="CASCADE"), nullable=False),
    Column("since", Instant, nullable=False),
)
IS_STOPPING = runs.c.id.in_(select(stopping.c.run_id))

# What an operator has paused: a queue, an entry, the schedule, or everything in maintenance mode.
pauses = Table(
    "taskflow_switches", metadata, Column("name", Text, primary_key=True), Column("since", Instant, nullable=False)
)

# For each entry, the latest slot whose record was deleted. What came before it is no longer known.
pruned_until = Table(
    "taskflow_horizons", metadata, Column("schedule", Text, primary_key=True), Column("slot", Instant, nullable=False)
)

# The slots since then whose run an operator has deleted.
forgotten = Table(
    "taskflow_forgotten",
    metadata,
    Column("schedule", Text, primary_key=True),
    Column("slot", Instant, primary_key=True),
    _flag("unstarted"),  # it was cancelled before it started, so the slot can be backfilled
)
