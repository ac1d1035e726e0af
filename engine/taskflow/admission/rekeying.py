"""Giving runs the keys that their job asks for now, worked out anew from their arguments.

They may have been dispatched before it had one of its policies, or by a version up to 0.2.0, which stored bare hashes.
"""

from typing import Any

from sqlalchemy import Row, func, literal, select, update
from sqlalchemy.orm import Session

from taskflow.admission.reconcile import BATCH, UNREADABLE, awaits_its_gate, limit_keys_of
from taskflow.database import reading, transaction
from taskflow.database.schema import among, db_now
from taskflow.jobs.definition import Job, known_shapes
from taskflow.jobs.limit_keys import current_spelling, holds_a_bare_key, is_bare
from taskflow.ledger.backlog import any_run
from taskflow.ledger.gating import change_gates
from taskflow.ledger.limit_tables import starts
from taskflow.ledger.lines import IN_LINE_ORDER, Waiter, in_line
from taskflow.ledger.misfits import may_fit
from taskflow.ledger.tables import GATED_BY_JOB, QUEUED, runs, state_is

#: The run that a counted start belongs to is looked for among so many of its job's latest.
RECENT_RUNS = 50_000
_RUNS = select(
    runs.c.id, runs.c.arguments, runs.c.gate, runs.c.rate_key, runs.c.order_key, runs.c["keys"].label("its_keys")
)
_BARE = holds_a_bare_key(runs.c.gate) | holds_a_bare_key(runs.c.rate_key)
_BARE_INSIDE = _RUNS.where(GATED_BY_JOB, ~runs.c.awaits_limit, _BARE)


def rekey_counted(job: Job[...]) -> bool:
    """Convert a batch of what counts against the job's limits. Returns whether that was all."""
    with reading() as db:
        inside = db.execute(_BARE_INSIDE.where(runs.c.job == job.name).limit(BATCH)).all()
        # Those from before the job had an order key are not in any line yet, and would be passed.
        ungated = state_is(QUEUED), runs.c.job == job.name, awaits_its_gate(), may_fit(known_shapes())
        if job.policies.order_key and any_run(db, *ungated):
            return False
        started = _started_lately(db, job) if job.policies.rate_key else []
    converted, starts_changed = _convert(job, [*inside, *started])
    return len(inside) < BATCH and converted >= {run.id for run in inside} and not starts_changed


def is_outdated(job: Job[...], run: Waiter) -> bool:
    lacks_keys = not job.policies.are_in(run.keys, run.order_key) and run.gate != UNREADABLE["gate"]
    return lacks_keys or is_bare(run.gate) or is_bare(run.rate_key)


def rekey_line(job: Job[...], front: Waiter) -> None:
    """A batch from its front, of the runs that wait with this one."""
    with_it = runs.c.id == front.id if front.order_key else in_line(literal(front.gate), literal(front.line))
    with reading() as db:
        given = {"name": job.name, "shape": job.signature.shape}
        waiting = db.connection().execute(_RUNS.where(with_it).order_by(*IN_LINE_ORDER).limit(BATCH), given).all()
    _convert(job, list(waiting))


def _started_lately(db: Session, job: Job[...]) -> list[Row[*tuple[Any, ...]]]:
    """A run for each bare key among the starts that still count."""
    counted = select(starts.c.rate_key).where(
        starts.c.job == job.name, ~starts.c.summed, starts.c.counts_until > db_now()
    )
    if not (keys := db.scalars(counted.where(holds_a_bare_key(starts.c.rate_key)).distinct().limit(BATCH)).all()):
        return []
    of_job = select(runs.c.id, runs.c.rate_key).where(runs.c.job == job.name)
    recent = of_job.order_by(runs.c.id.desc()).limit(RECENT_RUNS).subquery()
    ids = db.scalars(
        select(func.max(recent.c.id)).where(among(recent.c.rate_key, "keys", keys)).group_by(recent.c.rate_key)
    )
    return list(db.execute(_RUNS.where(among(runs.c.id, "ids", ids.all()))))


def _convert(job: Job[...], rows: list[Row[*tuple[Any, ...]]]) -> tuple[set[int], bool]:
    """Returns the runs that no one had locked, and whether any rate key was more than encrypted."""
    if not rows:
        return set(), False
    keys = {run.id: _keys_of(job, run) for run in rows}
    # The others are left to expire, since a rate counts a bare key with its encrypted form.
    changed = {
        run.rate_key: new
        for run in rows
        if run.rate_key and (new := keys[run.id]["rate_key"]) and new != current_spelling(run.rate_key)
    }
    with transaction() as db:
        unlocked = change_gates(db, keys)
        for old, new in sorted(changed.items()):
            db.execute(
                update(starts)
                .where(starts.c.job == job.name, starts.c.rate_key == old, ~starts.c.summed)
                .values(rate_key=new)
            )
    return unlocked, bool(changed)


def _keys_of(job: Job[...], run: Row[*tuple[Any, ...]]) -> dict[str, str | None]:
    """If the job has lost a key, or the arguments no longer fit it, the run keeps the company that it had."""
    anew = limit_keys_of(job, run.arguments) or {}
    stored = {"gate": run.gate, "rate_key": run.rate_key, "order_key": run.order_key}
    keys = {name: anew.get(name) or (key and current_spelling(key)) for name, key in stored.items()}
    keys["keys"] = anew.get("keys") or run.its_keys
    return keys if job.policies.are_in(keys["keys"], keys["order_key"]) else keys | {"gate": UNREADABLE["gate"]}
