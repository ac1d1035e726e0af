"""Runs whose arguments do not fit some worker's code, as in a rolling deploy. They wait for one whose code they fit.

A run lists the shapes of its job's signature that it is known not to fit, and a worker with one of them passes it by.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Text, case, exists, func, literal_column, select, true, update
from sqlalchemy.orm import Session

from taskflow.database.schema import among
from taskflow.hosting.keys import seal
from taskflow.ledger.claims import CLAIM_COLUMNS, Claim
from taskflow.ledger.leases import WORKER, Process, live_processes
from taskflow.ledger.outcomes import MAX_REASON
from taskflow.ledger.tables import QUEUED, SKIPPED, Cause, runs, state_guard
from taskflow.ledger.transitions import end_unstarted, fence
from taskflow.ledger.workflow_tables import steps

REASON = "Its arguments do not fit the code of a worker"
_OVERTAKEN = "Its arguments still fitted the code of no worker when the next slot was due."
#: Such a run waits at this gate if it has no other. In its queue, each claim of each worker would have to step over it.
MISFIT_GATE = "misfit"


def may_fit_shape(shape: ColumnElement[str]) -> ColumnElement[bool]:
    return runs.c.misfits.is_(None) | (func.replace(runs.c.misfits, shape, _quoted("")) == runs.c.misfits)


def may_fit(shapes: Mapping[str, str]) -> ColumnElement[bool]:
    """True of a run unless it is known not to fit its job's shape among these."""
    # Written into the statement, which is prepared once. Neither a job's name nor a shape needs quoting.
    of_jobs = [(_quoted(job), _quoted(shape)) for job, shape in sorted(shapes.items())]
    return may_fit_shape(case(*of_jobs, value=runs.c.job, else_=_quoted(""))) if shapes else true()


def shapes_of(worker: Process) -> dict[str, str]:
    return dict(worker.details.get("shapes", {}))


def may_take(worker: Process, job: str, misfits: str | None) -> bool:
    """Whether it knows the job, and has not found that such a run does not fit."""
    return job in worker.details["jobs"] and worker.details.get("shapes", {}).get(job) not in (misfits or "").split()


def any_may_take(workers: Iterable[Process], queue: str, job: str, misfits: str | None) -> bool:
    return any(each.serves(queue) and may_take(each, job, misfits) for each in workers)


def note_claimed_misfit(db: Session, claim: Claim, shape: str, problem: str) -> None:
    """Just before it is handed back. It gives up its place under its job's limits."""
    db.execute(update(runs).where(fence(claim)).values(_noted(shape, problem)))


def note_queued_misfits(db: Session, read: Mapping[int, str], shape: str, problem: str) -> None:
    """`read` has the arguments of each as they were read. Debouncing may have replaced them since."""
    db.execute(update(runs).where(_unchanged(db, read)).values(_noted(shape, problem)))


def forget_misfits(db: Session, read: Mapping[int, str], shape: str) -> None:
    """They fit some code of this shape after all."""
    others = func.nullif(func.trim(func.replace(func.replace(runs.c.misfits, shape, ""), "  ", " ")), "")
    db.execute(update(runs).where(_unchanged(db, read)).values(misfits=others))


def skip_stranded_slots(db: Session, ids: Sequence[int]) -> bool:
    """Of these runs, which block a later slot, those that no live worker may take. Returns whether there were any."""
    waiting = (among(runs.c.id, "ids", ids), state_guard(QUEUED), runs.c.misfits.is_not(None))
    # One that was caught up, backfilled or triggered is owed, and a workflow under way has effects to stand by.
    usual = (runs.c.slot.is_not(None), ~runs.c.in_turn, ~exists().where(steps.c.run_id == runs.c.id))
    these = select(*CLAIM_COLUMNS, runs.c.misfits).where(*waiting, *usual)
    found = db.execute(these.with_for_update(skip_locked=True)).all()
    workers = live_processes(db, WORKER) if found else []
    stranded = [run for run in found if not any_may_take(workers, run.queue, run.job, run.misfits)]
    for run in stranded:
        end_unstarted(db, Claim._make(run[: len(CLAIM_COLUMNS)]), SKIPPED, _OVERTAKEN, Cause.EXPIRED)
    return bool(stranded)


def _unchanged(db: Session, read: Mapping[int, str]) -> ColumnElement[bool]:
    still = select(runs.c.id, runs.c.arguments).where(among(runs.c.id, "ids", list(read)), state_guard(QUEUED))
    locked: Sequence[Any] = db.execute(still.with_for_update(skip_locked=True)).all()
    return among(runs.c.id, "ids", [run.id for run in locked if run.arguments == read[run.id]])


def _noted(shape: str, problem: str) -> dict[str, Any]:
    return {
        "misfits": func.coalesce(runs.c.misfits + " ", "") + shape,
        "gate": func.coalesce(runs.c.gate, MISFIT_GATE),
        "awaits_limit": True,
        "reason": REASON,
        "cause": Cause.MISFIT,
        "error": seal(problem[:MAX_REASON]),
    }


def _quoted(text: str) -> ColumnElement[str]:
    return literal_column(f"'{text}'", Text)
