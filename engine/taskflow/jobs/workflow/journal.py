"""A pass's reads and writes of its steps, which outlast an outage of the database."""

import json
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NoReturn, Protocol, TypeVar

from sqlalchemy.orm import Session

from taskflow.base.errors import Permanent
from taskflow.database import OUTAGES, after_commit, in_a_transaction, open_transaction
from taskflow.database.bounded import bounded_reading, bounded_transaction
from taskflow.database.errors import outlast_outage
from taskflow.database.schema import db_now
from taskflow.hosting.keys import seal
from taskflow.jobs.workflow.step import Step
from taskflow.ledger.claims import Claim, Outcome
from taskflow.ledger.steps import (
    Recorded,
    change_steps,
    confirm_owner,
    lock_as_owner,
    record_call,
    record_step,
    recorded_step,
    recorded_steps,
    renew_tries,
)
from taskflow.ledger.workflow_tables import Kind

T = TypeVar("T")
#: For this long after its claim or a recorded step, the ledger is not asked again whether the attempt owns its run.
OWNED_SECONDS = 0.05
#: How long a transaction may take whose size only the limits on steps and parts bound.
MANY_ROWS_SECONDS = 900


class Owner(Protocol):
    """What a pass needs of its attempt."""

    claim: Claim
    owned_at: float
    outcome: Outcome | None
    stored: str | None
    is_completing: bool
    ran_out_of_memory: bool

    def note_deadline(self) -> None: ...

    def fail_with(self, fault: Permanent) -> NoReturn: ...


class Journal:
    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self.met_an_outage = False
        #: When the `commit` step that is under way has lost its connection.
        self.lost_commits: list[float] = []
        #: The steps whose end the workflow has seen otherwise than their rows say, in that order.
        self.unsaved: dict[Step, None] = {}

    def reliably(self, action: Callable[[], T], step: Step | None = None) -> T:
        """Repeat it through an outage. Its commit may have gone through, so the step is read anew each time."""
        has_failed = False

        def once() -> T:
            nonlocal has_failed
            try:
                if has_failed and step:
                    self.read_again(step)
                return action()
            except OUTAGES:
                has_failed = self.met_an_outage = True
                raise

        return once() if in_a_transaction() else outlast_outage(once)

    def read_all(self) -> list[Recorded]:
        def read() -> list[Recorded]:
            with bounded_reading(MANY_ROWS_SECONDS) as db:
                return list(recorded_steps(db, self.owner.claim.run_id))

        return self.reliably(read) if self.owner.claim.attempt > 1 else []

    def read_again(self, step: Step) -> None:
        with bounded_transaction() as db:
            step.recorded = self.look_up(db, step)

    def look_up(self, db: Session, step: Step) -> Recorded | None:
        """It locks the run."""
        return recorded_step(db, self.owner.claim, step.key)

    def confirm_owner(self) -> None:
        """A worker that was frozen may have been replaced since it read the steps."""
        if time.monotonic() - self.owner.owned_at > OWNED_SECONDS:
            self.reliably(partial(confirm_owner, self.owner.claim))

    def record(self, db: Session, step: Step, *, is_progress: bool = True, **columns: Any) -> Recorded:
        """Progress gives the run all its tries again."""
        (renew_tries if is_progress else lock_as_owner)(db, self.owner.claim)
        recorded = record_step(db, self.owner.claim, identity(step) | {"started_at": db_now()}, **columns)
        after_commit(db, partial(self._committed, step, recorded, time.monotonic(), is_progress))
        return recorded

    def record_call(self, step: Step, took: float, **columns: Any) -> None:
        """A function's return, in the open transaction, or else in one of its own."""
        claim, asked_at = self.owner.claim, time.monotonic()
        columns |= identity(step)
        if not (claim.failures or open_transaction()):
            self._committed(step, record_call(None, claim, took, **columns), asked_at, True)
            return
        with nullcontext(db) if (db := open_transaction()) else bounded_transaction() as db:
            if claim.failures:
                renew_tries(db, claim)
            after_commit(db, partial(self._committed, step, record_call(db, claim, took, **columns), asked_at, True))

    def change(self, *changes: tuple[Collection[str], dict[str, Any]]) -> None:
        """Each has the names of some rows, and the values to give them."""

        def change() -> None:
            with bounded_transaction() as db:
                lock_as_owner(db, self.owner.claim)
                for names, values in changes:
                    change_steps(db, self.owner.claim, list(names), **values)

        self.reliably(change)

    def save(self, *, everything: bool = False) -> None:
        """Before anything is built on what the workflow has seen, so that every later pass sees the same."""
        if unsaved := [step for step in self.unsaved.copy() if everything or not step.is_unseen()]:
            with ExitStack() as locks:
                for step in unsaved:
                    locks.enter_context(step.writing)
                self.reliably(partial(self._save, unsaved))

    def drop_unsaved_failures(self) -> None:
        """The job has raised without going on from them, so its next try calls those steps again."""
        self.unsaved = {step: None for step in self.unsaved if not step.settle}

    def _save(self, unsaved: list[Step]) -> None:
        may_be_long = len(unsaved) > 100 or any(step.kind == Kind.GATHER for step in unsaved)
        with bounded_transaction(MANY_ROWS_SECONDS * may_be_long) as db:
            lock_as_owner(db, self.owner.claim)
            for step in unsaved:
                seen = {"position": step.position, "timers": step.timers, "cancelled": step.cancelled}
                ending = {"finished_at": db_now(), **step.settle(db)} if step.settle else {}
                self.record(db, step, is_progress=False, **seen, **ending)
                after_commit(db, partial(self.unsaved.pop, step, None))

    def _committed(self, step: Step, recorded: Recorded, asked_at: float, is_progress: bool) -> None:
        step.recorded, self.owner.owned_at = recorded, asked_at
        if is_progress and self.owner.claim.failures:
            self.owner.claim = self.owner.claim._replace(failures=0)


def identity(step: Step) -> dict[str, Any]:
    origin = step.origin and seal(json.dumps(step.origin))
    return {"name": step.key, "kind": str(step.kind), "origin": origin, "after": step.after}
