"""Once a worker has met a run that does not fit its code, it reads those behind it, so as not to claim each in turn.

It also reads those that others with its shape have left, since a shape does not show all that a validator depends on.
"""

import time
from collections import defaultdict
from contextlib import suppress

from sqlalchemy import literal, select

from taskflow.database import reading, transaction
from taskflow.database.schema import among
from taskflow.hosting import current_host
from taskflow.hosting.keys import unseal
from taskflow.jobs.arguments import Misfit, Signature
from taskflow.jobs.definition import known_jobs, known_shapes
from taskflow.ledger.misfits import forget_misfits, may_fit, may_fit_shape, note_queued_misfits
from taskflow.ledger.tables import MISFITS, QUEUED, runs, state_guard

BATCH = 250
RECHECK_SECONDS = 300


class Screener:
    def __init__(self) -> None:
        #: For each job, the id after which to read on.
        self._after: dict[str, int] = {}
        self._doubted: list[int] = []
        self._recheck_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._after or self._doubted)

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
        if not self._doubted and time.monotonic() >= self._recheck_at:
            self._recheck_at = time.monotonic() + RECHECK_SECONDS
            self._doubted = _passed_by()
        if batch := self._doubted[:BATCH]:
            del self._doubted[:BATCH]
            _recheck(batch)


def _passed_by() -> list[int]:
    noted = select(runs.c.id).where(MISFITS, state_guard(QUEUED), ~may_fit(known_shapes()))
    with reading() as db:
        return sorted(db.scalars(noted))


def _recheck(ids: list[int]) -> None:
    with reading() as db:
        rows = db.execute(select(runs.c.id, runs.c.job, runs.c.arguments).where(among(runs.c.id, "ids", ids))).all()
    fitting: dict[str, dict[int, str]] = defaultdict(dict)
    jobs = known_jobs()
    with current_host().context():
        for run_id, job, sealed in rows:
            with suppress(Exception):
                jobs[job].signature.load(unseal(sealed))
                fitting[jobs[job].signature.shape][run_id] = sealed
    for shape, read in fitting.items():
        with transaction() as db:
            forget_misfits(db, read, shape)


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
