"""Once a worker has met a run that does not fit its code, it reads those behind it, so as not to claim each in turn."""

from collections import defaultdict
from contextlib import suppress

from sqlalchemy import literal, select

from taskflow.database import reading, transaction
from taskflow.database.schema import among
from taskflow.hosting import current_host
from taskflow.hosting.keys import unseal
from taskflow.jobs.arguments import Misfit, Signature
from taskflow.jobs.definition import known_jobs
from taskflow.ledger.misfits import may_fit_shape, note_queued_misfits
from taskflow.ledger.tables import QUEUED, runs, state_guard

BATCH = 250


class Screener:
    def __init__(self) -> None:
        #: For each job, the id after which to read on.
        self._after: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self._after)

    def note(self, job: str, run_id: int) -> None:
        """From any thread: this run does not fit."""
        self._after.setdefault(job, run_id)

    def screen(self) -> None:
        """A batch of each such job. It goes on for as long as it finds any."""
        for job, after in self._after.copy().items():
            if last := _screen(known_jobs()[job].signature, after):
                self._after[job] = last
            else:
                del self._after[job]


def _screen(signature: Signature, after: int) -> int | None:
    """Returns the last run that it has read, if any did not fit."""
    following = select(runs.c.id).where(runs.c.job == signature.job, runs.c.id > after).order_by(runs.c.id)
    # One that has had an attempt may be a workflow under way, which only an attempt can tell.
    waiting = (state_guard(QUEUED), runs.c.attempt == 0, may_fit_shape(literal(signature.shape)))
    with reading() as db:
        ids = db.scalars(following.limit(BATCH)).all()
        rows = db.execute(select(runs.c.id, runs.c.arguments).where(among(runs.c.id, "ids", ids), *waiting)).all()
    found: dict[str, dict[int, str]] = defaultdict(dict)
    with current_host().context():
        for run_id, sealed in rows:
            with suppress(Exception):  # its attempt will say what else is wrong
                try:
                    signature.load(unseal(sealed))
                except Misfit as error:
                    found[str(error)][run_id] = sealed
    if not found:
        return None
    with transaction() as db:
        for problem, read in found.items():
            note_queued_misfits(db, read, signature.shape, problem)
    return int(ids[-1])
