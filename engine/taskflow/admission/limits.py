"""Concurrency, rate and turn-taking.

A run that has a limit waits at a gate, where it costs no message, thread or attempt. It is admitted
only when it could start without breaking the limit, so claiming it needs no further check.
"""

import random
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from itertools import groupby
from typing import Any

from sqlalchemy import ColumnElement, Integer, Row, Select, Text, bindparam, func, literal, select, true, update
from sqlalchemy.orm import Session

from taskflow.admission.rates import Rates
from taskflow.database import try_lock
from taskflow.database.for_each import ForEach
from taskflow.database.schema import among, db_now, unindexed
from taskflow.jobs.definition import Job, known_jobs
from taskflow.jobs.limit_keys import is_bare, spellings
from taskflow.ledger.backlog import READY
from taskflow.ledger.entry_order import ITS_TURN, at_the_front
from taskflow.ledger.leases import WORKER, live_processes
from taskflow.ledger.messages.redis_queues import Message
from taskflow.ledger.pauses import NOT_PAUSED
from taskflow.ledger.requests import TURN_GATE
from taskflow.ledger.tables import GATED, QUEUED, runs, state_guard, stopping

BATCH = 1000

_EVERY_QUEUE = true()
# A suspended run awaits its limit too, and so has given up its place.
_WAITING = runs.c.awaits_limit & state_guard(QUEUED) & READY
#: For each job, the queues in which its runs waited at the last look. It takes a scan, so admitting does not ask.
_queues_of: dict[str, set[str]] = {}
_ANY_WAITING = ForEach(
    lambda name: select(runs.c.job).where(GATED, runs.c.job == name, runs.c.awaits_limit).limit(1), name=Text()
)
_AT_THESE_GATES = (runs.c.job == bindparam("name")) & among(runs.c.gate, "gates")
_PLACES_TAKEN = select(runs.c.gate).where(GATED, ~runs.c.awaits_limit, _AT_THESE_GATES)
# No join: an empty table has no statistics, so PostgreSQL might start from the runs.
_ITS_GATE = select(runs.c.gate).where(runs.c.id == stopping.c.run_id, unindexed(runs.c.job) == bindparam("name"))
_PLACES_TAKEN_BY_THREADS = select(_ITS_GATE.scalar_subquery()).select_from(stopping)
# One statement, so that a run which is cancelled meanwhile is counted once.
_INSIDE = _PLACES_TAKEN.union_all(_PLACES_TAKEN_BY_THREADS).subquery()
_INSIDE_EACH = select(_INSIDE.c.gate, func.count()).group_by(_INSIDE.c.gate)
# It joins the queue at the back, or a pile at one gate would stay ahead of everyone else.
_LET_IN = (
    update(runs)
    .where(among(runs.c.id, "ids"), state_guard(QUEUED))
    .values(awaits_limit=False, run_at=db_now())
    .returning(runs.c.id, runs.c.queue, runs.c.run_at, runs.c.priority)
)


class BareKeys(Exception):
    """A run whose turn it is has keys that `bare_keys.py` must convert first."""


def jobs_at_gates(db: Session) -> list[Job[...]]:
    """Those known here of which any run waits at a gate."""
    jobs = known_jobs()
    return [jobs[name] for (name,) in _ANY_WAITING.rows(db, [{"name": name} for name in jobs])]


def rate_is_used_up(db: Session, job: Job[...]) -> bool:
    return not job.has_rate_key and not Rates(db, job).allows(None)


def open_gates(db: Session, job: Job[...], served: ColumnElement[bool] = _EVERY_QUEUE) -> list[str]:
    """The job's gates at which runs wait although there is room: for each queue, the first `BATCH` in order."""
    line = (runs.c.gate, runs.c.rate_key, runs.c.queue)
    waiting = select(*line, func.count().filter(served)).where(GATED, runs.c.job == job.name, _WAITING)
    order = (func.max(runs.c.priority).desc(), func.min(runs.c.run_at))
    rows = db.execute(waiting.where(NOT_PAUSED).group_by(*line).order_by(*order)).all()
    _queues_of[job.name] = {queue for _, _, queue, _ in rows}
    if not rows:
        return []
    rooms, rates = _rooms(db, job, {gate for gate, *_ in rows}), Rates(db, job)
    found: dict[str, None] = {}
    taken: Counter[str] = Counter()
    for gate, rate_key, queue, served_here in rows:
        if served_here and gate in rooms and gate not in found and taken[queue] < BATCH and rates.allows(rate_key):
            taken[queue] += 1
            found[gate] = None
    return list(found)


def admit(
    db: Session,
    job: Job[...],
    gates: Collection[str],
    served: ColumnElement[bool] = _EVERY_QUEUE,
    weights: Mapping[str, int] | None = None,
) -> list[Message] | None:
    """Let in as many runs as the job's limits allow, in their order. None means that someone else is at it.

    `weights` are those of the served queues, unless all are served.
    """
    if not try_lock(db, f"gate {job.name}"):
        return None
    rates, admitted = Rates(db, job, forget_old=True), list[Message]()
    rooms, shares = _rooms(db, job, gates), _shares(db, job, weights or {})
    again = True
    while again:
        ids, again = list[int](), False
        lines = [(_first(db, job, rooms, rates, which), weight) for which, weight in shares]
        if not any(line for line, _ in lines):  # they share nothing, or another queue has come since the last look
            lines = [(_first(db, job, rooms, rates, served), 1)]
        for run in _in_turns(lines):
            if is_bare(run.gate) or is_bare(run.rate_key):
                raise BareKeys
            if rooms[run.gate] > 0 and len(admitted) + len(ids) < BATCH:
                if rates.take(run.rate_key):
                    ids.append(run.id)
                    for gate in spellings(run.gate):
                        rooms[gate] -= 1
                else:
                    again = job.has_rate_key  # the runs behind it may have other keys
        admitted += map(Message._make, db.connection().execute(_LET_IN, {"ids": ids}).all() if ids else [])
    return admitted


def _shares(db: Session, job: Job[...], weights: Mapping[str, int]) -> list[tuple[ColumnElement[bool], int]]:
    """The queues that share the job's limits, with their weights.

    Other workers' queues are among them, or the worker that frees a place would always take it again.
    """
    queues = _queues_of.get(job.name, set())
    if len(queues) < 2:
        return []
    if weights and not queues <= weights.keys():
        workers = live_processes(db, WORKER)
        queues = {queue for queue in queues if queue in weights or any(each.serves(queue) for each in workers)}
    return [(_of_queue(queue), weights.get(queue, 1)) for queue in queues]


def _first(
    db: Session, job: Job[...], rooms: Mapping[str, int], rates: Rates, which: ColumnElement[bool]
) -> list[Row[*tuple[Any, ...]]]:
    """The runs that each gate has room for, in one order, since the gates may share a rate."""
    with_room = {gate: room for gate, room in rooms.items() if room > 0}
    # A look at many gates must not lock a whole backlog.
    most = min(max(2 * BATCH // (len(with_room) or 1), 1), BATCH, rates.most_at_once())
    first = []
    for of_entries, gates in groupby(sorted(with_room, key=_is_an_entrys), key=_is_an_entrys) if most else ():
        keys = [{"at_gate": gate, "most": min(with_room[gate], most)} for gate in gates]
        first += _lines(which, of_entries).rows(db, keys, name=job.name, used_up=rates.used_up())
    return sorted(first, key=lambda run: (-run.priority, run.run_at, run.id))


@lru_cache
def _lines(which: ColumnElement[bool], of_entries: bool) -> ForEach:
    def line(at_gate: ColumnElement[str], most: ColumnElement[int]) -> Select[*tuple[Any, ...]]:
        return _line(at_gate, of_entries).where(which).limit(most).with_for_update(skip_locked=True, of=runs)

    return ForEach(line, at_gate=Text(), most=Integer())


@lru_cache
def _of_queue(queue: str) -> ColumnElement[bool]:
    return runs.c.queue == queue


def _in_turns(lines: list[tuple[list[Row[*tuple[Any, ...]]], int]]) -> Iterator[Row[*tuple[Any, ...]]]:
    """Each turn is drawn by weight, which needs no record of the turns that other workers have given."""
    while len(lines := [each for each in lines if each[0]]) > 1:
        [(line, _)] = random.choices(lines, [weight for _, weight in lines])
        yield line.pop(0)
    yield from lines[0][0] if lines else ()


def admissible(db: Session, which: ColumnElement[bool]) -> Iterator[tuple[Job[...], int]]:
    """For each gate, one of these runs that waits there although its limits would let it in."""
    for job in jobs_at_gates(db):
        for gate in open_gates(db, job, which):
            given = {"name": job.name, "used_up": Rates(db, job).used_up()}
            if run_id := db.connection().scalar(_line(literal(gate), _is_an_entrys(gate)).where(which).limit(1), given):
                yield job, run_id


def _rooms(db: Session, job: Job[...], gates: Collection[str]) -> dict[str, int]:
    """Those of the gates that have room, and for how many. A gate is there in all its spellings, which share that."""
    alike = [spellings(gate) for gate in gates]
    given = {"name": job.name, "gates": [gate for same in alike for gate in same]}
    inside = dict(db.connection().execute(_INSIDE_EACH, given).all())
    rooms = ((same, _width(job, same[0]) - sum(inside.get(gate, 0) for gate in same)) for same in alike)
    return {gate: room for same, room in rooms if room > 0 for gate in same}


def _line(gate: ColumnElement[str], of_an_entry: bool) -> Select[*tuple[Any, ...]]:
    """The runs of the job `name` that wait at this gate, unless their rate key is among `used_up`."""
    columns = select(runs.c.id, runs.c.gate, runs.c.rate_key, runs.c.priority, runs.c.run_at)
    if of_an_entry:  # whose order is that of the slots, which the gate's index does not have
        front = at_the_front(func.substr(gate, len(TURN_GATE) + 1))
        here = columns.where(front, unindexed(runs.c.job) == bindparam("name"), unindexed(runs.c.gate) == gate)
    else:
        here = columns.where(GATED, runs.c.job == bindparam("name"), runs.c.gate == gate)
    waiting = here.where(_WAITING, ITS_TURN, NOT_PAUSED, ~among(func.coalesce(runs.c.rate_key, ""), "used_up"))
    return waiting.order_by(runs.c.priority.desc(), runs.c.run_at, runs.c.id)


def _width(job: Job[...], gate: str) -> int:
    return 1 if _is_an_entrys(gate) else job.concurrency or 1_000_000


def _is_an_entrys(gate: str) -> bool:
    return gate.startswith(TURN_GATE)
