"""Waiting for a run's result."""

import time
from typing import Any

from taskflow.base import options
from taskflow.base.errors import NotFound, RunFailed
from taskflow.base.options import Duration
from taskflow.database import open_transaction, reading
from taskflow.database.host_work import open_sessions
from taskflow.database.joining import is_joined
from taskflow.history import get_run
from taskflow.hosting import settings
from taskflow.jobs.definition import known_jobs
from taskflow.jobs.results import ENDINGS, result_in
from taskflow.ledger.announcing import announce_now
from taskflow.ledger.tables import runs
from taskflow.ledger.waking import WAIT_IS_OVER, wake
from taskflow.schedule.loading import load

MAX_REST_SECONDS = 0.25


def result_of(run_id: int, *, timeout: Duration = 30, typed: bool = True) -> Any:
    """What the run returned: as its annotation says or, unless `typed`, in JSON's form.

    Raises `RunFailed` if it ended without a result, and `TimeoutError` if it has not ended in time.
    """
    if open_transaction():
        raise RuntimeError("result_of() cannot wait inside a transaction, whose runs start only when it commits.")
    began, patience = time.monotonic(), options.seconds("timeout", timeout)
    try:
        with reading() as db:
            name = get_run(db, run_id).job
    except NotFound:
        if any(map(is_joined, open_sessions())):
            raise RuntimeError(f"Run {run_id} starts only when the app's session commits. Commit it first.") from None
        raise
    if typed and name not in known_jobs():
        load()
    while True:
        if settings().queue_connection == "sync":  # there is no worker to see that a wait is over
            announce_now(wake(WAIT_IS_OVER))
        with reading() as db:
            row = db.execute(ENDINGS.where(runs.c.id == run_id)).first()
            if row and not row.pending:
                break
            if (waited := time.monotonic() - began) >= patience or row is None:
                run = get_run(db, run_id)
                raise TimeoutError(
                    f"Run {run_id} is still {run.state} after {patience:g} s. {run.reason or ''}".strip()
                )
        time.sleep(min(0.005 + waited / 10, MAX_REST_SECONDS, patience - waited))
    if isinstance(result := result_in(row, typed=typed), RunFailed):
        raise result
    return result
