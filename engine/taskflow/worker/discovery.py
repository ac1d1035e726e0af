"""Jobs that a worker learns of from their runs, since they may be defined in a module that nothing has it import.

A process's jobs are written into its statements. So it looks for such jobs as it loads, and makes way for a new
process when a run names one that it has not looked for.
"""

import logging
from collections.abc import Callable
from contextlib import closing, suppress

from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from taskflow.base.redaction import redact
from taskflow.database import reading
from taskflow.database.pools import Pool
from taskflow.database.service_loop import DEADLINE_SECONDS
from taskflow.hosting import current_host
from taskflow.hosting.keys import unseal
from taskflow.jobs.definition import known_jobs
from taskflow.ledger.backlog import job_names
from taskflow.ledger.tables import runs

log = logging.getLogger(__name__)
#: By the start of the names that it is for. Each is given a job's name and a run's arguments, and defines the job.
finders: dict[str, Callable[[str, str], None]] = {}
_looked_for: set[str] = set()


def find_jobs() -> None:
    """Once the app is loaded. Ended runs count too, so that a restart does not forget a job."""
    if not finders:
        return
    _looked_for.update(known_jobs())
    # If the database is away, this process is replaced once it is back.
    with suppress(SQLAlchemyError), closing(Pool(DEADLINE_SECONDS)) as pool:
        with pool.in_use(), reading() as db:
            newest = select(runs.c.job, runs.c.arguments, runs.c.finished_at).order_by(runs.c.id.desc()).limit(1)
            found = [db.execute(newest.where(runs.c.job == name)).first() for name in new_names()]
        for name, arguments, finished_at in filter(None, found):
            _find(name, arguments, is_wanted=finished_at is None)
    _looked_for.update(known_jobs())


def new_names() -> list[str]:
    """Those in the ledger that a new process would look for, and this one has not."""
    if not finders:
        return []
    with reading() as db:
        return [name for name in job_names(db) if name.startswith(tuple(finders)) and name not in _looked_for]


def _find(name: str, arguments: str, *, is_wanted: bool) -> None:
    """A run that it cannot find a job for waits for a worker with other code."""
    _looked_for.add(name)
    finder = next(each for start, each in finders.items() if name.startswith(start))
    try:
        with current_host().context():
            finder(name, unseal(arguments))
    except Exception as error:
        if is_wanted:
            log.error("Cannot load the job %s, so its runs wait. %s", name, redact(f"{type(error).__name__}: {error}"))
