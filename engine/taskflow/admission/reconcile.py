"""Runs that are on the wrong side of their gate, because a queue or a job has changed since they got there.

The caller moves the bookmarks first.
"""

from typing import Any

from sqlalchemy import ColumnElement, Row, select, true

from taskflow.admission.starting import limited_jobs
from taskflow.database import reading, transaction
from taskflow.database.for_each import ForEach
from taskflow.hosting import current_host
from taskflow.hosting.keys import unseal
from taskflow.jobs.definition import Job, known_jobs, known_shapes
from taskflow.ledger.backlog import DUE, of_jobs
from taskflow.ledger.bookmarks import LANE_KEY, bookmarks, in_lane
from taskflow.ledger.gating import change_gates
from taskflow.ledger.leases import WORKER, Process, live_processes
from taskflow.ledger.misfits import MISFIT_GATE, any_may_take, may_fit
from taskflow.ledger.pauses import NOT_PAUSED
from taskflow.ledger.requests import TURN_GATE
from taskflow.ledger.tables import GATED, GATED_BY_JOB, QUEUED, runs, state_guard

BATCH = 1000
#: Its attempt will say what is wrong with such a run.
UNREADABLE = {"gate": "unreadable", "rate_key": None, "keys": None, "order_key": None}
_WAITS = {"awaits_limit": True}


def hold_stranded() -> None:
    """Take back the places of admitted runs whose queue has since been paused, or lost the workers that they fit."""
    marks = bookmarks()
    if not (heads := [marks.lanes[lane].run_at for lane in marks.due_lanes() if not lane.awaits_limit]):
        return
    admitted = GATED_BY_JOB & ~runs.c.awaits_limit & state_guard(QUEUED) & DUE & (runs.c.run_at >= min(heads))
    with reading() as db:
        rows = db.execute(
            select(*runs.c["id", "job", "queue", "misfits"], NOT_PAUSED.label("goes_on"))
            .where(admitted)
            .limit(2 * BATCH)
        ).all()
        workers = live_processes(db, WORKER) if rows else []
    if stranded := [run.id for run in rows if not (run.goes_on and _has_a_worker(run, workers))]:
        with transaction() as db:
            change_gates(db, dict.fromkeys(stranded, _WAITS), state_guard(QUEUED), GATED)


def _has_a_worker(run: Row[*tuple[Any, ...]], workers: list[Process]) -> bool:
    if run.misfits:
        return any_may_take(workers, run.queue, run.job, run.misfits)
    return any(each.serves(run.queue) for each in workers)


def awaits_its_gate() -> ColumnElement[bool]:
    """True of a run that was dispatched before its job had a limit."""
    return of_jobs(limited_jobs()) & (
        runs.c.gate.is_(None) | runs.c.gate.startswith(TURN_GATE) | (runs.c.gate == MISFIT_GATE)
    )


def gate_older_runs(*, only_due: bool) -> bool:
    """Put a batch of such runs behind their gates. Returns whether there were any."""
    marks = bookmarks()
    if not limited_jobs() or (only_due and not marks.due_lanes()):
        return False
    older = select(*runs.c["id", "job", "arguments"]).where(awaits_its_gate(), may_fit(known_shapes())).limit(BATCH)
    with reading() as db:
        in_each = ForEach(lambda **key: older.where(in_lane(**key), DUE if only_due else true()), **LANE_KEY)
        rows = in_each.rows(db, list(map(marks.of_lane, marks.due_lanes() if only_due else marks.lanes)))[:BATCH]
    gates = {run_id: (limit_keys_of(known_jobs()[job], sealed) or UNREADABLE) | _WAITS for run_id, job, sealed in rows}
    if not gates:
        return False
    with transaction() as db:
        return bool(change_gates(db, gates, state_guard(QUEUED)))


def limit_keys_of(job: Job[...], sealed: str) -> dict[str, str | None] | None:
    """None if the arguments cannot be read, or a key's function raises."""
    try:
        with current_host().context():
            return job.limit_keys(job.signature.load(unseal(sealed)))
    except Exception:
        return None
