"""What an operator does to a workflow's steps. A record that later steps were built on is never dropped alone."""

import json
import math
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

from sqlalchemy import delete, exists, select, update
from sqlalchemy.orm import Session

from taskflow.base.errors import BadInput, NotFound, Refused
from taskflow.database.schema import among
from taskflow.hosting.keys import Undecryptable, seal
from taskflow.jobs.cancelling import locked_run
from taskflow.jobs.workflow.origins import Origin
from taskflow.jobs.workflow.step import step_name
from taskflow.ledger.ancestry import ended_parts, parts_of
from taskflow.ledger.announcing import announce
from taskflow.ledger.backlog import any_run
from taskflow.ledger.retention import delete_trees
from taskflow.ledger.signals import TOO_MANY_DIGITS, Receipt
from taskflow.ledger.steps import Recorded, recorded_steps
from taskflow.ledger.tables import CANCELLED, DONE, FAILED, HOLDS, LIVE, QUEUED, SKIPPED, SUSPENDED, Cause, runs
from taskflow.ledger.undos import lock_undos, unfinished_undos
from taskflow.ledger.waking import wake_locked
from taskflow.ledger.workflow_tables import ACTS, IS_UNDO, OPEN, SIGNAL_WAITS, Kind, signals, steps

_later = steps.alias("later")
#: True of a part whose workflow has learnt how it ended, and has acted since.
IS_ACTED_ON = exists().where(
    steps.c.id == runs.c.step_id,
    ~IS_UNDO,
    _later.c.run_id == steps.c.run_id,
    _later.c.after >= steps.c.position,
    _later.c.kind.in_(ACTS),
)


def reopen_steps(db: Session, ids: Sequence[int]) -> None:
    """For a retry of these locked runs: the steps that they failed in get their tries again, or it is refused."""
    theirs = among(steps.c.run_id, "ids", ids)
    for run_id in db.scalars(select(steps.c.run_id).where(theirs, steps.c.to_blame | IS_UNDO).distinct()).all():
        recorded = recorded_steps(db, run_id)
        _refuse_to_build_on_undone_steps(db, run_id, recorded, [])
        # None has started. If the run ends badly again, they are queued anew.
        delete_trees(db, [each.id for each in lock_undos(db, run_id, recorded).values()])
        for blamed in (each for each in recorded if each.to_blame):
            if acted := _built_on(blamed, recorded):
                raise Refused(
                    f"Run {run_id} has gone on from the failure of {blamed.name!r} to {acted!r}, so a retry cannot "
                    f"simply try that step again. {_advice(run_id)}"
                )
            forget_steps(db, run_id, [each for each in _from(blamed, recorded) if each.kind != Kind.GATHER])
    is_last = ~exists().where(
        _later.c.run_id == steps.c.run_id, (_later.c.after >= steps.c.position) | (_later.c.id > steps.c.id)
    )
    db.execute(delete(steps).where(theirs, ~OPEN, steps.c.raised.is_not(None), is_last))
    reopened = {"to_blame": False, "value": None, "position": None, "finished_at": None}
    db.execute(update(steps).where(theirs, steps.c.to_blame).values(reopened))
    db.execute(update(steps).where(theirs, OPEN, steps.c.failures > 0).values(failures=0, until=None))


def refuse_a_part_that_was_acted_on(db: Session, ids: Sequence[int]) -> None:
    found = db.execute(select(runs.c.id, runs.c.parent_id).where(runs.c.id.in_(ids), IS_ACTED_ON)).first()
    if found:
        raise Refused(
            f"Run {found.id} is a part of run {found.parent_id}, whose later steps have acted on its failure. "
            f"Dispatch it anew, or, if that run has failed: {_advice(found.parent_id)}"
        )


def steps_from(db: Session, run_id: int, name: str) -> list[Recorded]:
    """The step and all that came after it, which a retry from there forgets. It locks the run, and changes nothing."""
    run = locked_run(db, run_id, "retried from a step", FAILED, CANCELLED, SUSPENDED)
    if run.state == SUSPENDED and run.cause not in HOLDS:
        raise Refused(f"Run {run_id} is suspended, and has not failed. To retry it from a step, cancel it first.")
    recorded = recorded_steps(db, run_id)
    first = _named(run_id, name, recorded)
    dropped = _from(first, recorded)
    for cursor in (each for each in recorded if each.kind == Kind.CURSOR and each not in dropped):
        if cursor.finished_at > first.started_at:
            raise Refused(f"The cursor {cursor.name!r} has moved on since {first.name!r}. Retry --from the cursor.")
    level, of_steps = [run_id], [among(steps.c.id, "dropped", [each.id for each in dropped])]
    while level:
        parts = db.execute(select(runs.c.id, LIVE.label("live")).where(parts_of(db, level, *of_steps))).all()
        level, of_steps = [each.id for each in parts], []
        if any(each.live for each in parts) or db.scalar(unfinished_undos(level).limit(1)):
            raise Refused(f"Run {run_id} has parts, or undos of parts, that have yet to end. Wait, or cancel them.")
    _refuse_to_build_on_undone_steps(db, run_id, recorded, dropped)
    return dropped


def forget_steps(db: Session, run_id: int, dropped: Sequence[Recorded]) -> None:
    """With their parts, which a later retry would repeat, and the signals that they took, so that they wait anew."""
    these = among(steps.c.id, "dropped", [each.id for each in dropped])
    delete_trees(db, ended_parts(db, parts_of(db, [run_id], these)))
    db.execute(delete(steps).where(these))
    waits = [each for each in dropped if each.kind in SIGNAL_WAITS and each.value]
    taken = [name for each in waits for name in each.signals or [each.name]]
    db.execute(delete(signals).where(signals.c.run_id == run_id, among(signals.c.name, "names", taken)))


def rename_step(db: Session, run_id: int, old: str, new: str) -> None:
    """Say that a record is that of the step which the code now calls `new`, whatever arguments it has there."""
    recorded = _recorded(db, run_id)[1]
    step, new = _named(run_id, old, recorded), step_name(new)
    if any(each.name == new and each is not step for each in recorded):
        raise Refused(f"Run {run_id} has a step {new!r} already.")
    changed = {"name": new}
    with suppress(Undecryptable):
        if step.origin:
            changed["origin"] = seal(json.dumps(Origin.of(step.origin)._replace(call=None, arguments=None, state=None)))
    db.execute(update(steps).where(steps.c.id == step.id).values(changed))
    announce(db, wake_locked(db, [run_id]))


def forget_step(db: Session, run_id: int, name: str) -> None:
    """Say that a step is gone from the code. Unless later steps stand on its record, that is deleted."""
    run, recorded = _recorded(db, run_id)
    step = _named(run_id, name, recorded)
    if any_run(db, parts_of(db, [run_id], steps.c.id == step.id), LIVE):
        raise Refused(f"The step {name!r} of run {run_id} has live parts. Wait for them, or cancel them.")
    if run.state in (FAILED, CANCELLED) and step.undo:
        raise Refused(f"The undo {name!r} has a run by now, which `taskflow runs:show {run_id}` names. Forget that.")
    if not (later := _built_on(step, recorded)):
        forget_steps(db, run_id, [step])
    elif run.cause == Cause.RENAMED:
        db.execute(update(steps).where(steps.c.id == step.id).values(origin=None))
    else:
        raise Refused(f"The step {later!r} came after {name!r}, and stands on its record. {_advice(run_id)}")
    announce(db, wake_locked(db, [run_id]))


def signal_value(typed: str) -> Any:
    """What an operator has typed for one. Nothing is True."""
    try:
        value = json.loads(typed) if typed.strip() else True
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError) as error:
        if "digits" in str(error):
            raise BadInput(TOO_MANY_DIGITS) from None
        raise BadInput('A signal\'s value must be JSON, such as true, 3, "text" in quotes or {"by": 3}.') from None
    return value


def after_signal(run_id: int, name: str, receipt: Receipt) -> str:
    if not receipt.counted:
        raise Refused("The signal does not count: the run has had one of that name, or that wait or the run is over.")
    return f"Sent {name!r} to run {run_id}. {receipt.remark(name) or ''}".strip()


def _recorded(db: Session, run_id: int) -> tuple[Any, Sequence[Recorded]]:
    return locked_run(db, run_id, "changed", QUEUED, SUSPENDED, FAILED, CANCELLED), recorded_steps(db, run_id)


def _named(run_id: int, name: str, recorded: Sequence[Recorded]) -> Recorded:
    exact = [each for each in recorded if each.name == name]
    if len(found := exact or [each for each in recorded if each.name.casefold() == name.strip().casefold()]) != 1:
        raise NotFound(f"Run {run_id} has no step {name!r}. `taskflow runs:show {run_id}` lists them.")
    return found[0]


def _from(first: Recorded, recorded: Sequence[Recorded]) -> list[Recorded]:
    """A step with no position is open, or inside another, or a cursor."""
    start = first.position or (first.after + 1 if first.finished_at else math.inf)

    def follows(step: Recorded) -> bool:
        if step.position:
            return bool(step.position >= start)
        is_inside = first.position and step.finished_at and step.kind != Kind.CURSOR and step.after >= first.after
        return bool(step.id >= first.id or is_inside)

    return list(filter(follows, recorded))


def _built_on(step: Recorded, recorded: Sequence[Recorded]) -> str | None:
    """The name of a step that has done something since the workflow saw this one end."""
    later = (each for each in recorded if each.kind in ACTS and step.position and each.after >= step.position)
    return next((each.name for each in later), None)


def _refuse_to_build_on_undone_steps(
    db: Session, run_id: int, recorded: Sequence[Recorded], dropped: Sequence[Recorded]
) -> None:
    """Nor may a step be taken again whose undo has yet to run. An undo whose run is gone counts as having run."""
    undos, theirs = [each for each in recorded if each.undo], lock_undos(db, run_id, recorded)
    is_live = any_run(db, runs.c.id == run_id, LIVE)
    none_has_started = is_live or all(each.id in theirs and not theirs[each.id].attempt for each in undos)
    if none_has_started and not any(each.undo for each in dropped):
        return
    if is_live:
        raise Refused(f"Those steps have undos. Cancel run {run_id}, so that they run, and then retry it from there.")
    if unfinished := [each.id for each in theirs.values() if each.state not in (DONE, SKIPPED)]:
        raise Refused(
            f"Run {run_id} is being undone, and run {min(unfinished)}, one of its undos, is not done. Once they all "
            f"are: {_advice(run_id)}"
        )
    if (first := _first_undone(undos, recorded)) not in dropped:
        raise Refused(
            f"The undos of run {run_id} may have taken back its steps from {first.name!r} on, so they no longer stand. "
            f"Use `taskflow queue:retry {run_id} --from` with that step, or an earlier one."
        )


def _first_undone(undos: Sequence[Recorded], recorded: Sequence[Recorded]) -> Recorded:
    """Each undo stands for the latest step before it that has no other, and for those that ran beside that one."""
    free = sorted((each for each in recorded if each.kind in ACTS and each.position), key=attrgetter("position"))
    undone = []
    for undo in sorted(undos, key=attrgetter("after")):
        if place := bisect_right(free, undo.after, key=attrgetter("position")):
            undone.append(free.pop(place - 1))
        elif not undone:  # it has come before its step
            return undo
    began = min(each.after for each in undone)
    return min([*undone, *(each for each in free if each.position > began)], key=attrgetter("position"))


def _advice(run_id: int) -> str:
    return f"`taskflow queue:retry {run_id} --from STEP` runs a step again together with all that came after it."
