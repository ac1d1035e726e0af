"""What becomes of an attempt that cannot read its run's arguments."""

from sqlalchemy import select

from taskflow.database import reading, transaction
from taskflow.database.errors import outlast_outage
from taskflow.jobs.arguments import Misfit
from taskflow.jobs.attempt import Attempt
from taskflow.ledger.claims import Claim, Ending, Outcome
from taskflow.ledger.leases import WORKER, live_processes
from taskflow.ledger.misfits import REASON, any_may_take, note_claimed_misfit
from taskflow.ledger.tables import Cause, runs


def wait_if_unreadable(attempt: Attempt, shape: str, error: Exception) -> Outcome | None:
    """None means that the attempt fails. A workflow under way is held, unless another worker's code may fit."""
    claim = attempt.claim
    if not (isinstance(error, Misfit) and outlast_outage(lambda: _another_may_fit(claim, shape))) and (
        held := attempt.as_workflow().hold_if_under_way("Its arguments cannot be read", str(error))
    ):
        return held
    if not isinstance(error, Misfit):
        return None
    outlast_outage(lambda: _note(claim, shape, str(error)))
    return Outcome(Ending.HANDED_BACK, REASON, str(error), cause=Cause.MISFIT, unstarted=True)


def _another_may_fit(claim: Claim, shape: str) -> bool:
    with reading() as db:
        misfits = f"{db.scalar(select(runs.c.misfits).where(runs.c.id == claim.run_id)) or ''} {shape}"
        return any_may_take(live_processes(db, WORKER), claim.queue, claim.job, misfits)


def _note(claim: Claim, shape: str, problem: str) -> None:
    with transaction() as db:
        note_claimed_misfit(db, claim, shape, problem)
