"""The lines of runs that wait at gates: finding those with room, and admitting from their fronts."""

import random
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from itertools import groupby
from typing import Any

from sqlalchemy import ColumnElement, Integer, Row, Select, Text, bindparam, func, literal, select, true
from sqlalchemy.orm import Session

from taskflow.admission.limits import POLICIES, Limits
from taskflow.database import try_lock
from taskflow.database.for_each import ForEach
from taskflow.database.schema import unindexed
from taskflow.jobs.definition import Job, known_jobs
from taskflow.jobs.limit_keys import is_bare, spellings
from taskflow.ledger.backlog import READY
from taskflow.ledger.entry_order import ITS_TURN, at_the_front
from taskflow.ledger.gating import let_in
from taskflow.ledger.leases import WORKER, live_processes
from taskflow.ledger.messages.redis_queues import Message
from taskflow.ledger.misfits import may_fit_shape
from taskflow.ledger.pauses import NOT_PAUSED
from taskflow.ledger.requests import TURN_GATE
from taskflow.ledger.tables import GATED, QUEUED, runs, state_guard

BATCH = 1000

_EVERY_QUEUE = true()
# A suspended run awaits its limit too, and so has given up its place.
_WAITING = runs.c.awaits_limit & state_guard(QUEUED) & READY & may_fit_shape(bindparam("shape", type_=Text))
#: For each job, the queues in which its runs waited at the last look. It takes a scan, so admitting does not ask.
_queues_of: dict[str, set[str]] = {}
_ANY_WAITING = ForEach(
    lambda name: select(runs.c.job).where(GATED, runs.c.job == name, runs.c.awaits_limit).limit(1), name=Text()
)
_KEYS = [runs.c[name] for name in dict.fromkeys(("gate", *(kind.column for kind in POLICIES)))]


class BareKeys(Exception):
    """A run whose turn it is has keys that `bare_keys.py` must convert first."""


def jobs_at_gates(db: Session) -> list[Job[...]]:
    """Those known here of which any run waits at a gate."""
    jobs = known_jobs()
    return [jobs[name] for (name,) in _ANY_WAITING.rows(db, [{"name": name} for name in jobs])]


def open_gates(db: Session, job: Job[...], served: ColumnElement[bool] = _EVERY_QUEUE) -> list[str]:
    """The job's gates at which runs wait although there is room: for each queue, the first `BATCH` in order."""
    waiting = select(*_KEYS, runs.c.queue, func.count().filter(served).label("served"))
    waiting = waiting.where(GATED, runs.c.job == job.name, _WAITING, NOT_PAUSED).group_by(*_KEYS, runs.c.queue)
    in_order = waiting.order_by(func.max(runs.c.priority).desc(), func.min(runs.c.run_at))
    lines = db.execute(in_order, {"shape": job.signature.shape}).all()
    _queues_of[job.name] = {line.queue for line in lines}
    if not lines:
        return []
    limits, found, taken = Limits(db, job, {line.gate for line in lines}), dict[str, None](), Counter[str]()
    for line in lines:
        if line.served and line.gate not in found and taken[line.queue] < BATCH and limits.allow(line):
            taken[line.queue] += 1
            found[line.gate] = None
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
    limits, shares, admitted = Limits(db, job, gates), _shares(db, job, weights or {}), list[Message]()
    for policy in limits.policies:
        policy.tidy(db)
    while True:
        passed_over, ids, refused = limits.parameters(), list[int](), False
        lines = [(_first(db, job, gates, limits, which), weight) for which, weight in shares]
        if not any(line for line, _ in lines):  # they share nothing, or another queue has come since the last look
            lines = [(_first(db, job, gates, limits, served), 1)]
        for run in _in_turns(lines):
            if is_bare(run.gate) or is_bare(run.rate_key):
                raise BareKeys
            if limits.room_at(run.gate) and len(admitted) + len(ids) < BATCH:
                ids += [run.id] if (taken := limits.take(run)) else []
                refused |= not taken
        admitted += let_in(db, ids)
        if not refused or limits.parameters() == passed_over:  # or else the runs behind may have other keys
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
    db: Session, job: Job[...], gates: Collection[str], limits: Limits, which: ColumnElement[bool]
) -> list[Row[*tuple[Any, ...]]]:
    """The runs that each gate has room for, in one order, since the gates may share a rate."""
    rooms = {each: room for gate in gates if (room := limits.room_at(gate)) for each in spellings(gate)}
    # A look at many gates must not lock a whole backlog.
    most, first = min(max(2 * BATCH // (len(rooms) or 1), 1), BATCH), []
    for of_entries, alike in groupby(sorted(rooms, key=_is_an_entrys), key=_is_an_entrys):
        keys = [{"at_gate": gate, "most": min(rooms[gate], most)} for gate in alike]
        first += _lines(which, of_entries).rows(
            db, keys, name=job.name, shape=job.signature.shape, **limits.parameters()
        )
    return sorted(first, key=lambda run: (-run.priority, run.run_at, run.id))


@lru_cache
def _lines(which: ColumnElement[bool], of_entries: bool) -> ForEach:
    def line(at_gate: ColumnElement[str], most: ColumnElement[int]) -> Select[*tuple[Any, ...]]:
        return _line(at_gate, of_entries).where(which).limit(most).with_for_update(skip_locked=True)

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
            given = {"name": job.name, "shape": job.signature.shape, **Limits(db, job, ()).parameters()}
            if run_id := db.connection().scalar(_line(literal(gate), _is_an_entrys(gate)).where(which).limit(1), given):
                yield job, run_id


def _line(gate: ColumnElement[str], of_an_entry: bool) -> Select[*tuple[Any, ...]]:
    """The runs of the job `name` that wait at this gate, and that no policy passes over."""
    columns = select(runs.c.id, *_KEYS, runs.c.priority, runs.c.run_at)
    if of_an_entry:  # whose order is that of the slots, which the gate's index does not have
        front = at_the_front(func.substr(gate, len(TURN_GATE) + 1))
        here = columns.where(front, unindexed(runs.c.job) == bindparam("name"), unindexed(runs.c.gate) == gate)
    else:
        here = columns.where(GATED, runs.c.job == bindparam("name"), runs.c.gate == gate)
    waiting = here.where(_WAITING, ITS_TURN, NOT_PAUSED, *(kind.passes_over for kind in POLICIES))
    return waiting.order_by(runs.c.priority.desc(), runs.c.run_at, runs.c.id)


def _is_an_entrys(gate: str) -> bool:
    return gate.startswith(TURN_GATE)
