"""What a run that has ended gives to whoever waits for it."""

from typing import Any

from sqlalchemy import Row, exists, select

from taskflow.base.errors import RunFailed
from taskflow.database.schema import db_now
from taskflow.hosting.keys import unseal
from taskflow.jobs.broker import broker
from taskflow.jobs.values.codec import Unstorable
from taskflow.jobs.values.returned import untyped
from taskflow.ledger.leases import ALIVE
from taskflow.ledger.tables import DONE, LIVE, Cause, leases, runs

_RETURNING = (
    runs.c.awaits_result
    & (runs.c.finished_at > db_now(-runs.c.timeout))
    & exists().where(leases.c.id == runs.c.worker, ALIVE)
)
#: Rows for `result_in`, which may be asked unless they are `pending`.
ENDINGS = select(
    *runs.c["id", "job", "state", "reason", "error", "cause", "result", "awaits_result", "finished_at"],
    (LIVE | _RETURNING).label("pending"),
)


def result_in(row: Row[*tuple[Any, ...]], *, typed: bool = True) -> Any:
    """The result, or else a `RunFailed`. A process that lacks the job gets the result in JSON's form."""
    if (failure := failure_in(row)) or row.result is None:
        return failure
    job: Any = broker.actors.get(row.job)
    try:
        return job.signature.result.load(unseal(row.result)) if job and typed else untyped(unseal(row.result))
    except Unstorable as error:
        return RunFailed(row.id, "Its result cannot be read", f"It {error}.", Cause.NO_RESULT, DONE)


def failure_in(row: Row[*tuple[Any, ...]]) -> RunFailed | None:
    if row.awaits_result:
        return RunFailed(row.id, "It completed, but lost its worker before it returned.", None, Cause.NO_RESULT, DONE)
    if row.state != DONE or row.cause:
        return RunFailed(row.id, row.reason, row.error and unseal(row.error), row.cause, row.state)
    return None


def replayed_result(name: str, stored: str | None) -> Any:
    """For a workflow, which must get what the job returned or nothing at all."""
    job: Any = broker.actors.get(name)
    if stored and not job:
        raise Unstorable(f"is of the job {name}, which this process lacks")
    return stored and job.signature.result.replay(stored)
