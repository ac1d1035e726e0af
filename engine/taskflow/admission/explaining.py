"""What a run at a gate waits for, and behind which run. It is worked out when someone asks, so it cannot go stale."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from sqlalchemy import Text, func, literal, select
from sqlalchemy.orm import Session

from taskflow.admission.gates import sharing_limits_with
from taskflow.admission.order import heads_by_key
from taskflow.admission.places import Places, buckets_of
from taskflow.admission.policy import Bucket, Situation
from taskflow.admission.stops import Stops
from taskflow.database import set_local
from taskflow.database.schema import among
from taskflow.jobs.definition import Job, known_jobs
from taskflow.jobs.limit_keys import current_spelling
from taskflow.jobs.policies import Limit
from taskflow.ledger.entry_order import ITS_TURN, leaders
from taskflow.ledger.lines import WAITERS, Waiter, read_lines
from taskflow.ledger.order import still_stopping
from taskflow.ledger.run_keys import keys_in
from taskflow.ledger.tables import FAILED, GATED_BY_JOB, QUEUED, RUNNING, SUSPENDED, runs, stopping

_OF_THE_HEAD = {
    QUEUED: "is waiting too",
    RUNNING: "is running",
    SUSPENDED: "is suspended",
    FAILED: "has failed for good. Retry or forget that run",
}


def explain_waits(db: Session, ids: Sequence[int]) -> dict[int, str]:
    """It says less about the runs of a job that this process has not loaded."""
    set_local(db.connection(), jit="off")  # compiling the read of a line takes a hundred times as long as running it
    by_job: dict[str, list[Waiter]] = defaultdict(list)
    for run in map(Waiter._make, db.execute(WAITERS.where(among(runs.c.id, "ids", ids)))):
        by_job[run.job].append(run)
    found: dict[int, str] = {}
    for name, waiting in by_job.items():
        found |= _for_limits(db, name, waiting) | _for_order(db, name, waiting)
    return found | dict(_for_entries(db, ids))


def _for_limits(db: Session, name: str, waiting: list[Waiter]) -> dict[int, str]:
    job = known_jobs().get(name)
    reasons = _by_its_policies(db, job, waiting) if job else _by_the_ledger(db, name, waiting)
    lines = {(run.gate, run.line): (run, 1) for run in waiting if not run.order_key}
    first = read_lines(db, name, job.signature.shape if job else "-", list(lines.values()), locking=False)
    fronts, found = {(run.gate, run.line): run.id for run in first}, {}
    for run, why in zip(waiting, reasons, strict=True):
        front = fronts.get((run.gate, run.line), run.id)
        found[run.id] = f"{why}." if front == run.id else f"{why}. Run {front} is the first in its line."
    return found


def _by_its_policies(db: Session, job: Job[...], waiting: list[Waiter]) -> list[str]:
    (places := Places(Situation(db, sharing_limits_with(job)))).count(
        theirs := [buckets_of(job, run) for run in waiting]
    )
    return [places.obstacle(each) or "Waits to be admitted" for each in theirs]


def _by_the_ledger(db: Session, job: str, waiting: list[Waiter]) -> Iterator[str]:
    """That has no terms, but it has each run's shared limits, their stops, and the runs that are past its gate."""
    buckets = {it: [Bucket(Stops, *each, is_shared=True) for each in keys_in(it.keys).limits] for it in waiting}
    situation = Situation(db, [])
    situation.limits = {each.name: Limit(each.name) for its_own in buckets.values() for each in its_own}
    rooms = (stops := Stops(situation)).rooms({each for its_own in buckets.values() for each in its_own})
    inside = select(runs.c.gate, func.min(runs.c.id)).where(GATED_BY_JOB, runs.c.job == job, ~runs.c.awaits_limit)
    ahead: dict[str, int] = dict(db.execute(inside.group_by(runs.c.gate)).all())
    for run in waiting:
        if stopped := [each for each in buckets[run] if not rooms[each]]:
            yield stops.explain(stopped[0])
        else:
            shared = "".join(f" or the limit {name}" for name in sorted({each.name for each in buckets[run]}))
            turn = " or its key's turn" if keys_in(run.keys).fair else ""
            behind = f", behind run {ahead[run.gate]}" if run.gate in ahead else ""
            yield f"Waits for its job's limit{shared}{turn}{behind}. A process that has loaded {job} can say more"


def _for_order(db: Session, name: str, waiting: list[Waiter]) -> dict[int, str]:
    if not (keys := {run.id: current_spelling(run.order_key) for run in waiting if run.order_key}):
        return {}
    heads, found = heads_by_key(db, name, set(keys.values())), {}
    unstopped = {current_spelling(key): run_id for key, run_id in still_stopping(db, name).items()}
    for run_id, key in keys.items():
        if key in heads and (head := heads[key]).run.id != run_id:
            found[run_id] = f"Waits behind run {head.run.id}, which has its order key and {_OF_THE_HEAD[head.state]}."
        elif key in unstopped:
            found[run_id] = f"Waits behind run {unstopped[key]}, which has its order key and has yet to stop."
    return found


def _for_entries(db: Session, ids: Sequence[int]) -> Iterator[tuple[int, str]]:
    """The runs of an entry that take turns. The one whose turn it is waits only for its job's limits."""
    these = select(runs.c.id, runs.c.schedule).where(among(runs.c.id, "ids", ids))
    held = db.execute(these.where(ITS_TURN.is_not(True))).all()  # which is NULL for some
    ahead = {entry: _first_of_an_entry(db, entry) for entry in {run.schedule for run in held}}
    for run_id, entry in held:
        first = next((each for each in ahead[entry] if each not in (None, run_id)), None)
        yield run_id, f"Waits for the earlier runs of its entry{f', behind run {first}' if first else ''}."


def _first_of_an_entry(db: Session, entry: str) -> list[int | None]:
    admitted, waiting, with_a_slot = (db.scalar(select(each)) for each in leaders(literal(entry, Text)))
    its_entry = select(runs.c.schedule).where(runs.c.id == stopping.c.run_id).scalar_subquery()
    return [admitted, db.scalar(select(stopping.c.run_id).where(its_entry == entry).limit(1)), with_a_slot, waiting]
