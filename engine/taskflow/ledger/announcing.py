"""What each driver does with new runs, once their transaction has committed."""

from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import Row
from sqlalchemy.orm import Session

from taskflow.base.seams import Seam
from taskflow.base.tasks import UNQUEUED
from taskflow.database import after_commit
from taskflow.database.async_drivers import off_the_loop
from taskflow.hosting import settings
from taskflow.ledger.messages.publisher import publisher
from taskflow.ledger.messages.redis_queues import Message

#: Each row has the run's id, queue, run_at, priority, created_at and awaits_limit.
Queued = Sequence[Row[*tuple[Any, ...]]]
#: Executes the runs in the caller.
sync_driver: Seam[Callable[[Queued], None]] = Seam()


def announce(db: Session, queued: Queued) -> None:
    if queued:
        after_commit(db, lambda: announce_now(queued))


def announce_now(queued: Queued) -> None:
    """The `database` driver does nothing, since its workers poll the ledger."""
    driver = settings().queue_connection
    if driver == "redis":
        # A delayed run is published by a sweeper when it falls due, and one with a limit when it is admitted.
        due = [run for run in queued if run.run_at <= run.created_at]
        ready = [Message(run.id, run.queue, run.run_at, run.priority) for run in due if not run.awaits_limit]
        publisher().submit(ready, awaits_limit=len(ready) < len(due))
    elif driver == "sync":
        off_the_loop(lambda: sync_driver.call(queued), of=UNQUEUED)
