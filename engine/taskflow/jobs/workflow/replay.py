"""One pass through a workflow's function, against the steps that earlier passes recorded."""

import json
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Protocol

from sqlalchemy.orm import Session

from taskflow import options
from taskflow.database import after_commit, open_transaction, reading, transaction
from taskflow.database.errors import outlast_outage
from taskflow.database.schema import db_now
from taskflow.errors import BadInput, Permanent, Suspended
from taskflow.jobs.workflow.exceptions import chain_of
from taskflow.jobs.workflow.renames import Origin, may_have_become
from taskflow.keys import seal, unseal
from taskflow.ledger.claims import Claim, Ending, Outcome, Wait
from taskflow.ledger.steps import (
    Recorded,
    blame_step,
    confirm_owner,
    record_call,
    record_step,
    recorded_steps,
    renew_tries,
)
from taskflow.ledger.tables import Cause
from taskflow.ledger.workflow_tables import Kind

MAX_STEPS = 10_000
#: A run that waits for a rename to be settled looks again this often, and whenever a worker starts.
RENAME_SECONDS = 300
#: For this long after its claim or a recorded step, the ledger is not asked again whether the attempt owns its run.
OWNED_SECONDS = 0.05
_WAITS = {Kind.GATHER, Kind.SLEEP, Kind.SIGNAL}
_CALLS = {Kind.STEP, Kind.COMMIT}


class Owner(Protocol):
    claim: Claim
    owned_at: float
    stored: str | None


@dataclass(eq=False)
class Step:
    """A step that this pass has reached."""

    name: str
    kind: Kind
    #: A sleep or a signal has none, since it has no effect that a rename could repeat.
    origin: Origin | None
    recorded: Recorded | None
    after: int
    #: Each records an earlier step's failure, which the workflow has now gone on from.
    owed: list[Callable[[], object]]


class Replay:
    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        #: Once it is set, this is how the attempt ends, even if the job catches `Suspended`.
        self.suspension: Outcome | None = None
        self.under_way: set[Step] = set()
        self._recorded: dict[str, Recorded] = {}
        if owner.claim.attempt > 1:
            with reading() as db:
                self._recorded = {each.name: each for each in recorded_steps(db, owner.claim.run_id)}
        #: Those with an effect that the pass has neither reached nor gone beyond.
        self._ahead = {name: each for name, each in self._recorded.items() if each.origin}
        self._reached: set[str] = set()
        self._latest = self._beyond = 0
        self._unsettled: dict[str, Callable[[], object]] = {}
        self._failures: dict[Step, BaseException] = {}

    def reach(self, name: str, kind: Kind, origin: Origin | None = None) -> Step:
        """It does not block, so async steps are reached in the order of the code. `admit` follows, then `leave`."""
        if self.suspension:
            raise Suspended(self.suspension.reason)
        if kind in _CALLS and name in self._unsettled:  # it raised, and the job is trying it again
            del self._unsettled[name]
            self._reached.discard(name)
        if problem := self._problem(name, kind):
            raise Permanent(problem)
        owed, self._unsettled = list(self._unsettled.values()), {}
        step = Step(name, kind, origin, self._recorded.get(name), self._latest, owed)
        self._beyond = max(self._beyond, step.recorded.after if step.recorded else 0)
        self._ahead.pop(name, None)
        self._reached.add(name)
        self.under_way.add(step)
        return step

    def admit(self, step: Step) -> None:
        for settle in step.owed:
            outlast_outage(settle)
        if step.origin and not step.recorded:
            self._refuse_a_rename(step.name, step.origin)
            # A worker that was frozen may have been replaced since it read the steps.
            if time.monotonic() - self.owner.owned_at > OWNED_SECONDS:
                outlast_outage(partial(confirm_owner, self.owner.claim))

    def leave(self, step: Step) -> None:
        self._latest = max(self._latest, step.recorded.id if step.recorded and step.kind != Kind.CURSOR else 0)
        self.under_way.discard(step)

    def record(self, db: Session, step: Step, **columns: Any) -> Recorded:
        new = self._identity(step)
        recorded = record_step(db, self.owner.claim, new.pop("name"), new | {"started_at": db_now()}, **columns)
        after_commit(db, partial(self._committed, step, recorded, time.monotonic()))
        return recorded

    def record_call(self, step: Step, took: float, **columns: Any) -> None:
        """In the open transaction, or else in one of its own."""
        claim, asked_at = self.owner.claim, time.monotonic()
        columns |= self._identity(step)
        if not (claim.failures or open_transaction()):
            self._committed(step, record_call(None, claim, took, **columns), asked_at)
            return
        with nullcontext(db) if (db := open_transaction()) else transaction() as db:
            if claim.failures:
                renew_tries(db, claim)
            after_commit(db, partial(self._committed, step, record_call(db, claim, took, **columns), asked_at))

    def failed(self, step: Step, error: BaseException, settle: Callable[[], object]) -> None:
        """If the job goes on to another step, `settle` records the failure, so that later passes go the same way."""
        self._failures[step] = error
        if not (step.recorded and step.recorded.finished_at):
            self._unsettled[step.name] = settle

    def blame(self, error: BaseException) -> None:
        """The job has raised. If that comes from a recorded failure, an operator's retry will undo that record."""
        chain = set(map(id, chain_of(error)))
        for step, failure in self._failures.items():
            if id(failure) in chain and step.recorded and step.recorded.finished_at:
                with transaction() as db:
                    blame_step(db, self.owner.claim, step.recorded.id)

    def rename(self, old: str, new: str | None) -> None:
        if new not in self._recorded and (step := self._recorded.pop(old, None)) and new:
            self._recorded[new] = step
        self._ahead.pop(old, None)

    def suspend(self, reason: str, wait: Wait | None = None, **fields: Any) -> NoReturn:
        self.suspension = Outcome(Ending.SUSPENDED, reason, wait=wait or Wait(), **fields)
        raise Suspended(reason)

    def _identity(self, step: Step) -> dict[str, Any]:
        """A step that an earlier pass recorded under another name keeps that one."""
        name = self._recorded[step.name].name if step.name in self._recorded else step.name
        origin = step.origin and seal(json.dumps(step.origin))
        return {"name": name, "kind": step.kind.value, "origin": origin, "after": step.after}

    def _committed(self, step: Step, recorded: Recorded, asked_at: float) -> None:
        step.recorded, self.owner.owned_at = recorded, asked_at
        if self.owner.claim.failures:
            self.owner.claim = self.owner.claim._replace(failures=0)

    def _problem(self, name: str, kind: Kind) -> str | None:
        if self.owner.stored:
            return f"The {kind} {name!r} comes after completing(), which has ended the run."
        if open_transaction():
            return f"The {kind} {name!r} is inside a transaction, which it must not be. For writes, use run.commit()."
        for other in self.under_way.copy():
            if (kinds := {kind, other.kind}) & _WAITS and kinds != {Kind.GATHER}:
                return (
                    f"The {kind} {name!r} begins before the {other.kind} {other.name!r} is over, and a wait cannot run "
                    "inside or beside another step. In async code, await one and then the other."
                )
        if name in self._reached:
            return f'The name {name!r} is used twice in this run. In a loop, write f"{name}-{{number}}".'
        if len(self._reached) >= MAX_STEPS:
            return f"A run may have {MAX_STEPS:,} steps. For more, gather parts or keep a cursor."
        if (step := self._recorded.get(name)) and step.kind != kind and {step.kind, kind} != _CALLS:
            return f"{name!r} was recorded as a {step.kind}, and is now a {kind}. Give it another name."
        return None

    def _refuse_a_rename(self, name: str, origin: Origin) -> None:
        for step in (each for each in self._ahead.copy().values() if each.id > self._beyond):
            if may_have_become(step.name, Origin(*json.loads(unseal(step.origin))), origin):
                reason = f"The new step {name!r} may be the recorded step {step.name!r}, renamed, so it was not run."
                self.suspend(reason, cause=Cause.RENAMED, delay=RENAME_SECONDS)


def step_name(name: str) -> str:
    if not isinstance(name, str):
        raise BadInput(f'A step needs a name first, as in run.step("load", load), not a {type(name).__name__}.')
    return options.key("A step's name", name)
