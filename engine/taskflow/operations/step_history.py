"""Reading a workflow: its steps, their parts, and its signals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from traceback import TracebackException
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from taskflow.base.masking import masked
from taskflow.base.quotations import Quotations
from taskflow.database.schema import among
from taskflow.history import UNREADABLE, secrets_of
from taskflow.hosting.keys import Undecryptable, unseal
from taskflow.jobs.values.codec import Unstorable
from taskflow.jobs.workflow.exceptions import load_exception
from taskflow.ledger.tables import runs
from taskflow.ledger.undos import undos_of
from taskflow.ledger.workflow_tables import OPEN, SIGNAL_WAITS, Kind, signals, steps

MAX_ERROR = 1000
_TO_BLAME = (
    steps.c.to_blame
    | steps.c.error.is_not(None)
    | (OPEN & (steps.c.raised.is_not(None) | (steps.c.kind == Kind.GATHER)))
)


@dataclass(frozen=True)
class Undo:
    job: str
    run_id: int | None = None
    state: str | None = None


@dataclass(frozen=True)
class Step:
    id: int
    name: str
    kind: str
    started_at: datetime
    #: The end of a sleep, or of the wait for a signal.
    until: datetime | None
    finished_at: datetime | None
    #: Whether a wait for a signal ended without one.
    timed_out: bool
    #: Whether the workflow's own code cancelled it.
    cancelled: bool = False
    #: How often its function has raised, and whether that was its last word.
    failures: int = 0
    failed: bool = False
    #: What it last raised, or why the workflow cannot go on from it. Masked.
    error: str | None = None
    #: Whether the run's failure, if it has failed, is this step's. A failure that the workflow has caught is not.
    to_blame: bool = False
    #: For a wait, the names of its signals.
    signals: list[str] = field(default_factory=list)
    #: For an undo, its job, and its run once it has one.
    undo: Undo | None = None
    #: For a gather, how many of its parts are in each state.
    parts: dict[str, int] = field(default_factory=dict)


class Gather(NamedTuple):
    run_id: int
    name: str


def steps_of(db: Session, run_id: int, *, limit: int, before: int | None = None) -> list[Step]:
    """The latest ones, or those before this step's id, oldest first. Their values stay unread."""
    older = [] if before is None else [steps.c.id < before]
    columns = steps.c[
        "id", "name", "kind", "started_at", "until", "finished_at", "cancelled", "failures", "signals", "undo"
    ]
    is_empty = steps.c.value.is_(None).label("is_empty")
    its_steps = select(*columns, steps.c.raised, steps.c.error, _TO_BLAME.label("to_blame"), is_empty).where(
        steps.c.run_id == run_id, *older
    )
    rows = db.execute(its_steps.order_by(steps.c.id.desc()).limit(limit)).all()[::-1]
    of_undos = select(runs.c.step_id, runs.c.id, runs.c.state).where(undos_of([run_id]))
    undo_runs = {step_id: run for step_id, *run in db.execute(of_undos)} if any(row.undo for row in rows) else {}
    secrets = secrets_of(db, run_id) if rows else []
    shown = _name_shown(secrets)
    found = [
        Step(
            row.id,
            shown(row.name),
            *row[2:6],
            timed_out=bool(row.kind in SIGNAL_WAITS and row.finished_at and row.is_empty and not row.cancelled),
            cancelled=row.cancelled,
            failures=row.failures,
            failed=bool((row.raised or row.error) and not row.cancelled),
            error=None if row.cancelled else _error_of(row.raised, row.error, secrets),
            to_blame=bool(row.to_blame),
            signals=list(map(shown, row.signals or [row.name])) if row.kind in SIGNAL_WAITS else [],
            undo=row.undo and Undo(row.undo["job"], *undo_runs.get(row.id, ())),
        )
        for row in rows
    ]
    if gathers := {each.id: each for each in found if each.kind == Kind.GATHER}:
        theirs = runs.c.step_id.is_not(None) & among(runs.c.step_id, "ids", list(gathers))
        by_state = (runs.c.step_id, runs.c.state)
        for step_id, state, count in db.execute(select(*by_state, func.count()).where(theirs).group_by(*by_state)):
            gathers[step_id].parts[state] = count
    return found


def signals_of(db: Session, run_id: int, *, limit: int) -> dict[str, datetime]:
    """When each of the latest was sent."""
    sent = select(signals.c.name, signals.c.sent_at).filter_by(run_id=run_id)
    rows = db.execute(sent.order_by(signals.c.sent_at.desc()).limit(limit)).all()
    shown = _name_shown(secrets_of(db, run_id) if rows else [])
    return {shown(name): sent_at for name, sent_at in rows}


def _error_of(raised: str | None, error: str | None, secrets: Sequence[str]) -> str | None:
    try:
        if error:
            text = f"Its value {unseal(error)}."
        elif raised:
            exception = load_exception(unseal(raised), lambda _what: None)
            # As in a traceback, which survives a `__str__` that raises.
            message = str(TracebackException(type(exception), exception, None, compact=True))
            text = ": ".join(filter(None, (type(exception).__name__, message)))
        else:
            return None
    except Undecryptable:
        return UNREADABLE
    except Unstorable as problem:
        text = f"Its exception {problem}."
    # As in a traceback, since no page could hold the lone surrogates of a file's name.
    return str(masked(text.encode(errors="backslashreplace").decode(), secrets))[:MAX_ERROR]


def _name_shown(secrets: Sequence[str]) -> Callable[[str], str]:
    """A signal's name is stored in lower case."""
    quotations = Quotations([*secrets, *map(str.lower, secrets)])
    return lambda name: masked(name, [*secrets, *map(str.lower, secrets)]) if quotations.spans(name) else name


def gather_of(db: Session, step_id: int | None) -> Gather | None:
    """The step that a part or an undo belongs to. None if there is no such step, or no longer."""
    row = db.execute(select(steps.c.run_id, steps.c.name).where(steps.c.id == step_id)).first() if step_id else None
    return Gather(*row) if row else None
