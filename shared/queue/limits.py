"""Concurrency, rate and turn-taking.

A run that has a limit is held at a gate, where it costs no message, thread or attempt. It is admitted
only when it could start without breaking the limit, so claiming it needs no further check.
"""

from collections.abc import Iterable, Sequence

from sqlalchemy import ColumnElement, bindparam, delete, exists, func, insert, select, true, update
from sqlalchemy.orm import Session

from shared.database import lock, reading, transaction
from shared.keys import unseal
from shared.queue.backlog import DUE, of_jobs
from shared.queue.jobs import Job, known_jobs
from shared.queue.leases import WORKER, live_processes
from shared.queue.ledger import Claim, still
from shared.queue.redis_queue import Message
from shared.queue.requests import TURN_GATE
from shared.queue.switches import NOT_SWITCHED_OFF
from shared.queue.tables import LIVE, QUEUED, runs, starts, state_is
from shared.schema import db_now

BATCH = 200

_EVERY_QUEUE = true()
_GATED = runs.c.gate.is_not(None) & LIVE
_WAITING = runs.c.held & DUE
_other = runs.alias("other")
_ITS_TURN = ~runs.c.in_turn | ~exists().where(
    _other.c.schedule == runs.c.schedule,
    _other.c.finished_at.is_(None),
    _other.c.id != runs.c.id,
    ~_other.c.lifted,
    ~_other.c.held
    | (_other.c.slot < runs.c.slot)
    | (runs.c.slot.is_(None) & (_other.c.slot.is_not(None) | (_other.c.id < runs.c.id))),
)
_GATES = (
    select(runs.c.job, runs.c.gate, func.count().filter(~runs.c.held)).where(_GATED).group_by(runs.c.job, runs.c.gate)
)


def open_gates(db: Session, served: ColumnElement[bool] = _EVERY_QUEUE) -> dict[str, list[str]]:
    """For each job known here, the gates at which runs wait although there is room."""
    jobs = known_jobs()
    found: dict[str, list[str]] = {}
    with_waiters = _GATES.having(func.count().filter(_WAITING & NOT_SWITCHED_OFF & served) > 0)
    for name, gate, admitted in db.execute(with_waiters.order_by(func.min(runs.c.run_at))):
        if name in jobs and admitted < _width(jobs[name], gate) and len(found.get(name, ())) < BATCH:
            found.setdefault(name, []).append(gate)
    return found


def admit(
    db: Session, job: Job[...], gates: Iterable[str], served: ColumnElement[bool] = _EVERY_QUEUE
) -> list[Message]:
    """Let in as many runs as the job's limits allow, oldest first."""
    lock(db, f"gate {job.name}")
    allowance = _rate_allowance(db, job)
    admitted: list[Message] = []
    for gate in gates:
        if len(admitted) >= allowance:
            break
        here = _GATED & (runs.c.job == job.name) & (runs.c.gate == gate)
        room = min(_width(job, gate) - _count(db, here & ~runs.c.held), allowance - len(admitted))
        if room > 0:
            first = select(runs.c.id).where(here, _WAITING, _ITS_TURN, NOT_SWITCHED_OFF, served)
            ids = db.scalars(first.order_by(runs.c.run_at, runs.c.id).limit(room)).all()
            # It joins the queue at the back, or a pile at one gate would stay ahead of everyone else.
            let_in = update(runs).where(runs.c.id.in_(ids), still(QUEUED)).values(held=False, run_at=db_now())
            admitted += map(Message._make, db.execute(let_in.returning(runs.c.id, runs.c.queue, runs.c.run_at)))
    return admitted


def hold_stranded() -> None:
    """Take back the places of admitted runs whose queue has since been paused or lost its workers."""
    admitted = _GATED & ~runs.c.held & still(QUEUED) & DUE
    with reading() as db:
        rows = db.execute(select(runs.c.id, runs.c.queue, NOT_SWITCHED_OFF).where(admitted).limit(10 * BATCH)).all()
        workers = live_processes(db, WORKER) if rows else []
    if stranded := [run_id for run_id, queue, on in rows if not (on and any(each.serves(queue) for each in workers))]:
        with transaction() as db:
            db.execute(update(runs).where(runs.c.id.in_(stranded), still(QUEUED)).values(held=True))


def awaits_its_gate() -> ColumnElement[bool]:
    """True of a run that was dispatched before its job had a limit."""
    limited = {name for name, job in known_jobs().items() if job.concurrency or job.rate}
    return of_jobs(limited) & (runs.c.gate.is_(None) | runs.c.gate.startswith(TURN_GATE))


def gate_older_runs() -> bool:
    """Put a batch of such runs behind their gates. Returns whether there were any."""
    with reading() as db:
        older = select(runs.c.id, runs.c.job, runs.c.arguments).where(state_is(QUEUED), awaits_its_gate())
        rows = sorted(db.execute(older.limit(5 * BATCH)))  # in one order, so that two workers cannot deadlock
    if rows:
        gates = [{"run": run_id, "gate": _gate_of(known_jobs()[name], sealed)} for run_id, name, sealed in rows]
        with transaction() as db:
            db.connection().execute(
                update(runs).where(runs.c.id == bindparam("run"), still(QUEUED)).values(held=True), gates
            )
    return bool(rows)


def _gate_of(job: Job[...], sealed: str) -> str | None:
    try:
        return job.gate(job.signature.load(unseal(sealed)))
    except Exception:
        return "unreadable"  # its attempt will say what is wrong with it


def note_starts(db: Session, claims: Sequence[Claim]) -> None:
    """Count new attempts against their jobs' rates, in the transaction that claims them."""
    for claim in claims:
        if claim.gate and (rate := known_jobs()[claim.job].rate):
            db.execute(insert(starts).values(job=claim.job, counts_until=db_now(rate.seconds)))


def _width(job: Job[...], gate: str) -> int:
    return 1 if gate.startswith(TURN_GATE) else job.concurrency or 1_000_000


def _rate_allowance(db: Session, job: Job[...]) -> int:
    if job.rate is None:
        return BATCH
    # An admitted run may start at any moment, so it counts already. Those are read first: one that is
    # claimed between the two reads then counts twice, where the other order would miss it.
    pending = _count(db, _GATED & (runs.c.job == job.name) & ~runs.c.held & still(QUEUED))
    db.execute(delete(starts).where(starts.c.job == job.name, starts.c.counts_until <= db_now()))
    recent = db.execute(select(func.count()).where(starts.c.job == job.name)).scalar_one()
    return min(BATCH, job.rate.starts - pending - recent)


def _count(db: Session, condition: ColumnElement[bool]) -> int:
    return db.execute(select(func.count()).select_from(runs).where(condition)).scalar_one()
