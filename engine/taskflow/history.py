"""Reading the ledger: what ran, what did not, and why. Reasons and attempts come with their secrets masked."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime
from functools import cache, partial
from typing import Any

from sqlalchemy import ColumnElement, Row, case, exists, func, select
from sqlalchemy.orm import Session

from taskflow.base.errors import NotFound, RunFailed
from taskflow.base.masking import masked
from taskflow.base.seams import Seam
from taskflow.clock import iso
from taskflow.database import reading
from taskflow.database.schema import MAX_ID, among, db_now
from taskflow.hosting.keys import Undecryptable, unseal
from taskflow.ledger.backlog import BEHIND_ITS_PREDECESSOR, EXPIRED, MEETS_A_QUARANTINE
from taskflow.ledger.leases import ABANDONED, WORKER, Occupancy, live_processes
from taskflow.ledger.misfits import MISFIT_GATE, may_take
from taskflow.ledger.pauses import MAINTENANCE, all_pauses, queue_pause
from taskflow.ledger.run_filter import RunFilter as RunFilter
from taskflow.ledger.run_secrets import secrets_by_run, secrets_in_sealed
from taskflow.ledger.tables import (
    DEBOUNCED,
    DONE,
    IS_STOPPING,
    LIVE,
    QUEUED,
    RUNNING,
    SUSPENDED,
    Cause,
    attempts,
    runs,
    tags,
)

#: For each of these runs, which policy keeps it waiting.
waits_at_gates: Seam[Callable[[Session, Sequence[int]], dict[int, str]]] = Seam()
PASSES = 20
UNREADABLE = "(encrypted with a key that this process lacks)"


@dataclass(frozen=True)
class Run:
    id: int
    job: str
    queue: str
    state: str
    attempt: int
    failures: int
    tries: int
    priority: int
    schedule: str | None
    slot: datetime | None
    last_slot: datetime | None
    slots: int | None
    #: Why it ended as it did or, while it is live, what it waits for.
    reason: str | None
    #: The same for code, where one of `Cause` applies.
    cause: str | None
    progress: int | None
    progress_of: int | None
    worker: str | None
    #: The run that dispatched it, the run whose hook it is, and the run that it was skipped for.
    parent_id: int | None
    hook_of: int | None
    blocked_by: int | None
    #: For a part, the step of its parent that gathers it.
    step_id: int | None
    request_id: str | None
    unique_key: str | None
    created_at: datetime
    run_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None
    tags: tuple[str, ...] = ()
    #: Once it has ended, how long its last attempt took. It may have waited long after that for a cancel.
    seconds: float | None = None


@dataclass(frozen=True)
class PastAttempt:
    attempt: int
    worker: str
    ending: str
    reason: str | None
    traceback: str | None
    output: str | None
    started_at: datetime
    finished_at: datetime | None


_NAMES = [field.name for field in fields(Run) if field.name in runs.c]
_LAST_ATTEMPT = (attempts.c.run_id == runs.c.id) & (attempts.c.attempt == runs.c.attempt)
# Earlier versions stored tags and keys in clear, whatever they held.
_MAY_QUOTE_ARGUMENTS = (
    (runs.c.state == SUSPENDED) | runs.c.unique_key.is_not(None) | exists().where(tags.c.run_id == runs.c.id)
)
_earlier = runs.alias("predecessor")
_PREDECESSOR = select(func.min(_earlier.c.id)).where(
    *(_earlier.c[name] == runs.c[name] for name in ("job", "debounce_key")),
    _earlier.c.id < runs.c.id,
    _earlier.c.finished_at.is_(None),
)
_RUNS = select(
    *runs.c[*_NAMES, "error", "awaits_limit", "in_maintenance", "suspect", "prefetched", "misfits", "gate"],
    (runs.c.run_at > db_now()).label("delayed"),
    ABANDONED.label("abandoned"),
    MEETS_A_QUARANTINE.label("meets_a_quarantine"),
    IS_STOPPING.label("stopping"),
    EXPIRED.label("expired"),
    (LIVE & BEHIND_ITS_PREDECESSOR).label("behind"),
    case((LIVE & DEBOUNCED, _PREDECESSOR.scalar_subquery())).label("predecessor"),
    select(attempts.c.finished_at).where(_LAST_ATTEMPT).scalar_subquery().label("attempt_ended_at"),
    case((_MAY_QUOTE_ARGUMENTS, runs.c.arguments)).label("arguments"),
)
#: For an app's own statements, as when its table holds a run's id. A live run has no `finished_at`.
run_rows = select(
    *runs.c["id", "job", "state", "attempt", "parent_id", "hook_of", "progress", "progress_of"],
    *runs.c["created_at", "run_at", "finished_at"],
    IS_STOPPING.label("stopping"),
).subquery("run_rows")


def list_runs(db: Session, only: RunFilter, *, limit: int, before: int | None = None) -> list[Run]:
    """Newest first. Pass the last id of one page as `before` to get the next."""
    older = [] if before is None else [runs.c.id < before]
    return read_runs(db, *only.conditions(db), *older, limit=limit)


def read_runs(db: Session, *conditions: ColumnElement[bool], limit: int) -> list[Run]:
    # Chosen first, or SQLite would work out the other columns for every run that it sorts.
    chosen = select(runs.c.id).where(*conditions).order_by(runs.c.id.desc()).limit(limit).correlate(None)
    rows = db.execute(_RUNS.where(runs.c.id.in_(chosen)).order_by(runs.c.id.desc())).all()
    waits = _Waits(db, rows) if any(row.state == QUEUED for row in rows) else None
    tagged: dict[int, tuple[str, ...]] = defaultdict(tuple)
    of_these = select(tags).where(among(tags.c.run_id, "ids", [row.id for row in rows])).order_by(tags.c.tag)
    for tag, run_id in db.execute(of_these) if rows else ():
        tagged[run_id] += (tag,)
    # A suspended run's reason is the engine's own, and is polled for as long as the run waits.
    of_trees = secrets_by_run(db, [row.id for row in rows if _may_quote(row) and row.state != SUSPENDED])
    found = []
    for row in rows:
        secrets = of_trees.get(row.id) or secrets_in_sealed(row.arguments)
        reason = masked(_reason(row), secrets) if _may_quote(row) else _reason(row)
        if waits and row.state == QUEUED:
            reason = waits.explain(row, reason)
        if row.prefetched:
            reason = "Its worker has prefetched it, and has yet to say whether it has started."
        if row.abandoned:
            reason = f"Its worker {row.worker} was lost. It waits for another worker to end that attempt."
        key, its_tags = row.unique_key and masked(row.unique_key, secrets), tagged[row.id]
        run = replace(Run(*row[: len(_NAMES)]), reason=reason, seconds=_seconds(row), unique_key=key)
        found.append(replace(run, tags=tuple(masked(tag, secrets) for tag in its_tags)) if its_tags else run)
    return found


def get_run(db: Session, run_id: int) -> Run:
    if 0 < run_id <= MAX_ID and (found := read_runs(db, runs.c.id == run_id, limit=1)):
        return found[0]
    raise NotFound(f"There is no run {run_id}. It may have been pruned or forgotten.")


def get_runs(db: Session, ids: Sequence[int]) -> list[Run]:
    """Those that still exist, newest first."""
    return read_runs(db, among(runs.c.id, "ids", ids), limit=len(ids)) if ids else []


def runs_caused_by(db: Session, run_id: int, *, limit: int, before: int | None = None) -> list[Run]:
    """Its hooks and what it dispatched, newest first, without its parts."""
    caused = ((runs.c.parent_id == run_id) & runs.c.step_id.is_(None)) | (runs.c.hook_of == run_id)
    older = [] if before is None else [runs.c.id + 0 < before]
    # The sum hides the primary key's order. For a run with many parts, the planner would walk the whole ledger by it.
    newest = select(runs.c.id).where(caused, *older).order_by((runs.c.id + 0).desc()).limit(limit)
    return get_runs(db, db.scalars(newest).all())


def attempts_of(db: Session, run: Run, *, limit: int | None = None, before: int | None = None) -> list[PastAttempt]:
    """Oldest first, the one that is running included. With a limit, the latest, or the latest before that attempt."""
    older = [] if before is None else [attempts.c.attempt < min(before, run.attempt + 1)]
    kept = select(attempts).where(attempts.c.run_id == run.id, *older)
    rows = db.execute(kept.order_by(attempts.c.attempt.desc()).limit(limit)).all()[::-1]
    shown = partial(masked, secrets=secrets_of(db, run.id))
    past = [
        PastAttempt(
            *(row.attempt, row.worker, row.ending),
            *(shown(_reason(row)), shown(_opened(row.traceback)), shown(_opened(row.output))),
            *(row.started_at, row.finished_at),
        )
        for row in rows
        if row.attempt < run.attempt or run.state != RUNNING
    ]
    if run.state in (RUNNING, DONE) and run.worker and run.started_at and (before is None or run.attempt < before):
        output = shown(_opened(db.scalar(select(runs.c.output).where(runs.c.id == run.id))))
        number = run.attempt or 1  # a prefetched one may have started
        past.append(PastAttempt(number, run.worker, run.state, None, None, output, run.started_at, run.finished_at))
    return past[-limit:] if limit else past


def output_of(db: Session, run_id: int) -> str:
    """What the run's latest attempt printed, after the latest passes of a workflow that ended in a wait. Unmasked."""
    passes = select(attempts.c.output).join(runs).where(runs.c.id == run_id, attempts.c.attempt < runs.c.attempt)
    earlier = db.scalars(passes.where(attempts.c.ending == SUSPENDED).order_by(attempts.c.attempt.desc()).limit(PASSES))
    sealed = [*earlier.all()[::-1], db.scalar(select(runs.c.output).where(runs.c.id == run_id))]
    return "".join(_opened(each) or "" for each in sealed)


def secrets_of(db: Session, run_id: int) -> list[str]:
    """Those of its tree, to mask wherever they turn up."""
    return secrets_by_run(db, [run_id]).get(run_id, [])


def failure_of(run_id: int | None) -> RunFailed:
    """How a run last failed, for its failure hook."""
    last = select(attempts).where(attempts.c.run_id == run_id).order_by(attempts.c.attempt.desc()).limit(1)
    with reading() as db:
        row = db.execute(last).first()
    if row is None:
        return RunFailed(run_id or 0, "The record of the failure has been deleted.", None)
    return RunFailed(row.run_id, row.reason, _opened(row.error), row.cause)


class _Waits:
    """Works out what a queued run waits for. It is not stored, so it cannot go stale."""

    def __init__(self, db: Session, rows: Sequence[Row[*tuple[Any, ...]]]) -> None:
        gated = [row.id for row in rows if row.state == QUEUED and row.awaits_limit and not row.delayed]
        self._at_gates = cache(lambda: waits_at_gates.call(db, gated))
        self._pauses = all_pauses(db)
        self._workers = live_processes(db, WORKER)
        self._occupancy = Occupancy(db, self._workers)

    def explain(self, run: Row[*tuple[Any, ...]], reason: str | None) -> str:
        if run.cause == Cause.MISFIT:
            return f"{self._obstacle(run)} {reason}"
        earlier = f" Attempt {run.attempt}: {reason}" if run.attempt and run.reason else ""
        return self._obstacle(run) + earlier

    def _obstacle(self, run: Row[*tuple[Any, ...]]) -> str:
        serving = [worker for worker in self._workers if worker.serves(run.queue)]
        if run.expired:
            return "Has expired, and will be skipped."
        if run.delayed:
            return f"Waits until {iso(run.run_at)}."
        if queue_pause(run.queue) in self._pauses:
            return f"Waits because the queue {run.queue} is paused."
        if MAINTENANCE in self._pauses and not run.in_maintenance:
            return "Waits for the end of maintenance mode."
        if not serving:
            return f"Waits because no worker serves the queue {run.queue}."
        if not (able := [worker for worker in serving if run.job in worker.details["jobs"]]):
            return f"Waits for a worker that knows the job {run.job}."
        if not (able := [worker for worker in able if may_take(worker, run.job, run.misfits)]):
            return "Waits for a worker with other code."
        if run.stopping:
            return f"Waits until the thread of its last attempt has stopped, on {run.worker}."
        if run.behind:
            which = f" That is run {run.predecessor}." if run.predecessor else ""
            return f"Waits for the end of the run before it with its debounce key.{which}"
        if run.awaits_limit and run.gate != MISFIT_GATE:
            return self._at_gates().get(run.id, "Waits to be admitted.")
        if run.meets_a_quarantine:
            return "Waits for the end of another run that has lost a worker, since either may be what ended it."
        kinds = [(worker, worker.is_async(run.job, run.suspect)) for worker in able]
        if any(self._occupancy.has_room(worker, run.queue, is_async=is_async) for worker, is_async in kinds):
            place = "An event loop has room" if all(is_async for _, is_async in kinds) else "A thread is free"
            return f"{place} for it, and no worker has taken it yet."
        if all(is_async for _, is_async in kinds):
            return "Waits because each worker has all the async runs that it may have."
        if any(map(self._occupancy.has_a_free_thread, able)):
            return "Waits because each worker keeps its last thread for the other queues."
        return "Waits for a free thread."


def _seconds(row: Row[*tuple[Any, ...]]) -> float | None:
    ended_at = row.finished_at if row.state == DONE else row.attempt_ended_at
    return (ended_at - row.started_at).total_seconds() if row.finished_at and row.started_at and ended_at else None


def _reason(row: Row[*tuple[Any, ...]]) -> str | None:
    return f"{row.reason.rstrip('.')}: {_opened(row.error)}" if row.error else row.reason


def _may_quote(row: Row[*tuple[Any, ...]]) -> bool:
    """Whether its reason may hold the words of a job, or of a hook that was called as it was cancelled."""
    return bool(row.error or (row.reason and row.attempt))


def _opened(sealed: str | None) -> str | None:
    try:
        return sealed and unseal(sealed)
    except Undecryptable:
        return UNREADABLE
