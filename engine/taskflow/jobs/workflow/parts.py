"""The steps that take parts: queueing those, reading how they ended, and keeping one as an undo."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any, Generic

from sqlalchemy import Row, func, select
from sqlalchemy.orm import Session
from typing_extensions import TypeVar

from taskflow import clock
from taskflow.base.errors import BadInput, PartsFailed, Permanent, RunFailed
from taskflow.database.bounded import bounded_reading, bounded_transaction
from taskflow.database.schema import among, db_now
from taskflow.hosting import settings
from taskflow.hosting.keys import seal, unseal
from taskflow.jobs.cancelling import cancel_parts
from taskflow.jobs.results import ENDINGS, failure_in, replayed_result
from taskflow.jobs.tracing import trace_dispatch
from taskflow.jobs.workflow.actions import Action
from taskflow.jobs.workflow.deadlocks import refuse_to_wait_for_itself
from taskflow.jobs.workflow.fingerprints import fingerprints
from taskflow.jobs.workflow.journal import MANY_ROWS_SECONDS
from taskflow.jobs.workflow.origins import Origin
from taskflow.jobs.workflow.replay import Replay
from taskflow.jobs.workflow.step import Pending, Step
from taskflow.ledger.ancestry import ancestors
from taskflow.ledger.backlog import any_run
from taskflow.ledger.claims import Ending, Outcome
from taskflow.ledger.requests import Request, record
from taskflow.ledger.tables import DONE, LIVE, LIVE_STATES, SKIPPED, runs
from taskflow.ledger.undos import stored_undo, unfinished_undos
from taskflow.ledger.waking import last_live_part
from taskflow.ledger.workflow_tables import steps

#: What a job's run gives, once it has been awaited if need be.
R_co = TypeVar("R_co", covariant=True, default=Any)
MAX_PARTS = 1_000_000
MAX_DEPTH = 50
MAX_RESULT_BYTES = 200_000_000
#: Results up to this size in all are copied into the step's record, so that later passes need not ask for them.
MAX_COPIED_BYTES = 50_000
BATCH = 5000
#: How soon to look again for a result that follows `completing()`.
RETURNING = timedelta(seconds=0.2)
#: Sealing adds up to this much to a result, and then a third.
_OVERHEAD = 83
_SLOWEST_PARTS_A_SECOND = 200


@dataclass(frozen=True)
class Part(Generic[R_co]):
    request: Request
    arguments: Mapping[str, Any] = field(repr=False, compare=False)


def origin_with(parts: Sequence[Part], origin: Origin) -> Origin:
    """Results are given by place, so each place must mean the same part in every pass."""
    columns: dict[str, list[Any]] = defaultdict(list)
    for place, part in enumerate(parts):
        for name, value in part.arguments.items():
            columns[f"{name} of {part.request.job}"] += (place, value)
    jobs = [part.request.job for part in parts]
    counted = {"parts, in number": len(parts), f"parts, in their order as {', '.join(sorted(set(jobs)))}": jobs}
    return origin._replace(callee="parts", arguments=fingerprints(columns | counted))


def checked(name: str, parts: Iterable[Part]) -> list[Part]:
    listed = list(islice(parts, MAX_PARTS + 1))
    if len(listed) > MAX_PARTS:
        raise Permanent(f"{name!r} has over {MAX_PARTS:,} parts. Gather parts that gather parts.")
    if wrong := [each for each in listed if not isinstance(each, Part)]:
        raise Permanent(f"{name!r} takes what job.part(…) gives, not a {type(wrong[0]).__name__}.")
    return listed


class Gather(Action):
    def __init__(self, replay: Replay, step: Step, parts: Iterable[Part], allow_failures: bool) -> None:
        super().__init__(replay, step)
        self._given, self._allow_failures = parts, allow_failures
        self._parts: list[Part] = []
        #: For each part, a `RunFailed`, or its job and its stored result.
        self._endings: list[Any] | None = None

    def advance(self) -> Pending | None:
        step = self.step
        if not step.recorded:  # only this pass reads a generator, and only once
            self._parts = checked(step.name, self._given)
            if step.origin and not step.origin.callee:
                step.origin = origin_with(self._parts, step.origin)
        return super().advance()

    def go_on(self) -> Pending | None:
        step = self.step
        if not step.recorded:
            self._fan_out()
        assert step.recorded is not None
        waiting = Pending(step, f"Waits for the parts of {step.name!r}.")
        with bounded_reading() as db:
            if db.scalar(select(last_live_part(step.recorded.id))):
                return waiting._replace(gathering=step.recorded.id)
        rows = self._read()
        if any(row.pending for row in rows):
            return waiting._replace(until=clock.now() + RETURNING)
        if failed := [row.id for row in rows if row.state != DONE]:
            with bounded_reading() as db:
                undos = db.execute(unfinished_undos(failed)).all()
            if live := [each for each in undos if each.state in LIVE_STATES]:
                return Pending(
                    step, f"Waits until the failed parts of {step.name!r} are undone.", gathering=live[-1].step_id
                )
            if undos:
                self.replay.hold(f"A part of {step.name!r} has failed, and so has its undo, run {undos[0].id}.")
        self.ended_at = max((row.finished_at for row in rows), default=None)
        self._endings = list(map(_ending, rows))
        if self._allow_failures or not _failures(self._endings):
            with bounded_transaction() as db:
                self.journal.record(
                    db, step, **self._settled(db), finished_at=db_now(), position=self.replay.place(step)
                )
        else:
            step.settle = self._settled
        return None

    def result(self) -> list[Any]:
        with self.reading("result of a part"):
            results = [each if isinstance(each, RunFailed) else replayed_result(*each) for each in self._ended()]
        if not self._allow_failures and any(isinstance(each, RunFailed) for each in results):
            self.step.failure = PartsFailed(self.step.name, results)
        return results

    def when_cancelled(self, db: Session) -> dict[str, Any]:
        run_id = self.journal.owner.claim.run_id
        reason = f"Run {run_id} has cancelled the step {self.step.name!r}, which it is a part of."
        cancel_parts(db, run_id, reason, steps.c.name == self.step.key)
        return {}

    def _fan_out(self) -> None:
        """The step and its parts commit together, so no part can be queued twice."""
        claim, step = self.journal.owner.claim, self.step
        # The sync driver takes them once this attempt is over, so that they do not use up its timeout.
        announced = settings().queue_connection != "sync"
        with bounded_transaction(len(self._parts) / _SLOWEST_PARTS_A_SECOND) as db:
            if claim.step_id and len(ancestors(db, claim.run_id)) >= MAX_DEPTH:
                raise Permanent(f"Parts may be nested {MAX_DEPTH} deep, and those of {step.name!r} would be deeper.")
            refuse_to_wait_for_itself(db, claim.run_id, step.name, (each.request for each in self._parts))
            recorded = self.journal.record(db, step, allows_failures=self._allow_failures)
            for start in range(0, len(self._parts), BATCH):
                batch = self._parts[start : start + BATCH]
                requests = [replace(each.request, parent_id=claim.run_id, step_id=recorded.id) for each in batch]
                trace_dispatch(requests, partial(record, db, announced=announced))

    def _read(self) -> Sequence[Row[*tuple[Any, ...]]]:
        assert self.step.recorded is not None
        mine = runs.c.step_id == self.step.recorded.id
        size = select(func.sum(func.length(runs.c.result)), func.count(runs.c.result)).where(mine)
        with bounded_reading(MANY_ROWS_SECONDS) as db:
            sealed, count = db.execute(size).one()
            if (sealed or 0) * 3 // 4 - count * _OVERHEAD <= MAX_RESULT_BYTES:
                return db.execute(ENDINGS.where(mine).order_by(runs.c.id)).all()
        raise Permanent(f"The results of {self.step.name!r} take over {MAX_RESULT_BYTES:,} bytes. Return ids instead.")

    def _settled(self, db: Session) -> dict[str, Any]:
        """The parts that have failed stay so for the workflow from now on, whatever becomes of them."""
        endings = self._endings or []
        failures = _failures(endings)
        if failures and any_run(db, among(runs.c.id, "ids", [each[0] for each in failures]), LIVE):
            self.replay.stop(Outcome(Ending.SUSPENDED, f"A part of {self.step.name!r} has just been retried."))
        kept: dict[str, Any] = {"failures": failures}
        results = [None if isinstance(each, RunFailed) else each for each in endings]
        if sum(len(each[0]) + len(each[1] or "") for each in results if each) <= MAX_COPIED_BYTES:
            kept["results"] = results
        return {"value": seal(json.dumps(kept))}

    def _ended(self) -> list[Any]:
        if self._endings is not None:
            return self._endings
        assert self.step.recorded is not None
        kept = recorded_endings(self.step.recorded.value)
        if "results" in kept:
            failures = iter(kept["failures"])
            return [each or RunFailed(*next(failures)) for each in kept["results"]]

        failed = {each[0]: RunFailed(*each) for each in kept["failures"]}
        return [failed.get(row.id) or _ending(row) for row in self.journal.reliably(self._read)]


class GatherOfOne(Gather):
    def result(self) -> Any:
        return super().result()[0]


class Undo(Action):
    """Records a part, which the ledger queues if the run ends badly."""

    def __init__(self, replay: Replay, step: Step, part: Part) -> None:
        super().__init__(replay, step)
        self._request = request = part.request
        if request.delay or request.at or request.expires_at or request.expires_in:
            raise BadInput(f"The undo {step.name!r} runs when its turn comes, so it takes no delay, at or expires.")

    def go_on(self) -> None:
        undo, position = stored_undo(self._request), self.replay.place(self.step)
        with bounded_transaction() as db:
            refuse_to_wait_for_itself(db, self.journal.owner.claim.run_id, self.step.name, [self._request])
            self.journal.record(db, self.step, undo=undo, finished_at=db_now(), position=position)


def recorded_endings(sealed: str) -> dict[str, Any]:
    """0.2.0 kept only the failures, as a list."""
    kept = json.loads(unseal(sealed))
    return {"failures": kept} if isinstance(kept, list) else dict(kept)


def _ending(row: Row[*tuple[Any, ...]]) -> Any:
    has_skipped_itself = row.state == SKIPPED and not row.cause
    return (None if has_skipped_itself else failure_in(row)) or (row.job, row.result and unseal(row.result))


def _failures(endings: list[Any]) -> list[tuple[Any, ...]]:
    return [each.args for each in endings if isinstance(each, RunFailed)]
