"""What a run at a gate waits for, and behind which run. It is worked out when someone asks, so it cannot go stale."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy.orm import Session

from taskflow.admission.order import heads_by_key
from taskflow.admission.places import Places
from taskflow.admission.policy import Situation
from taskflow.database.schema import among
from taskflow.jobs.definition import known_jobs
from taskflow.jobs.limit_keys import current_spelling
from taskflow.ledger.lines import WAITERS, Waiter, read_lines
from taskflow.ledger.order import still_stopping
from taskflow.ledger.tables import FAILED, QUEUED, RUNNING, SUSPENDED, runs

_OF_THE_HEAD = {
    QUEUED: "is waiting too",
    RUNNING: "is running",
    SUSPENDED: "is suspended",
    FAILED: "has failed for good. Retry or forget that run",
}


def explain_waits(db: Session, ids: Sequence[int]) -> dict[int, str]:
    """It says less about the runs of a job that this process has not loaded."""
    by_job: dict[str, list[Waiter]] = defaultdict(list)
    for run in map(Waiter._make, db.execute(WAITERS.where(among(runs.c.id, "ids", ids)))):
        by_job[run.job].append(run)
    found: dict[int, str] = {}
    for name, waiting in by_job.items():
        found |= _for_limits(db, name, waiting) | _for_order(db, name, waiting)
    return found


def _for_limits(db: Session, name: str, waiting: list[Waiter]) -> dict[int, str]:
    job = known_jobs().get(name)
    places = job and Places(Situation(db, [job]))
    if places:
        places.count(waiting)
    lines = {(run.gate, run.line): (run, 1) for run in waiting if not run.order_key}
    first = read_lines(db, name, job.signature.shape if job else "-", list(lines.values()), locking=False)
    fronts, found = {(run.gate, run.line): run.id for run in first}, {}
    for run in waiting:
        why = (places and places.obstacle(run)) or ("Waits to be admitted" if job else "Waits for its job's limit")
        front = fronts.get((run.gate, run.line), run.id)
        found[run.id] = f"{why}." if front == run.id else f"{why}. Run {front} is the first in its line."
    return found


def _for_order(db: Session, name: str, waiting: list[Waiter]) -> dict[int, str]:
    if not (keys := {run.id: current_spelling(run.order_key) for run in waiting if run.order_key}):
        return {}
    heads, found = heads_by_key(db, name, set(keys.values())), {}
    stopping = {current_spelling(key): run_id for key, run_id in still_stopping(db, name).items()}
    for run_id, key in keys.items():
        if key in heads and (head := heads[key]).run.id != run_id:
            found[run_id] = f"Waits behind run {head.run.id}, which has its order key and {_OF_THE_HEAD[head.state]}."
        elif key in stopping:
            found[run_id] = f"Waits behind run {stopping[key]}, which has its order key and has yet to stop."
    return found
