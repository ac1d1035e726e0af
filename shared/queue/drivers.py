"""What each QUEUE_CONNECTION does with new runs, once their transaction has committed."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row
from sqlalchemy.orm import Session

from shared.database import after_commit
from shared.queue.publisher import publisher
from shared.queue.redis_queue import Message
from shared.settings import settings


def announce(db: Session, queued: Sequence[Row[*tuple[Any, ...]]]) -> None:
    """Each row has the run's id, queue, run_at, created_at and held."""
    match settings().queue_connection:
        case "redis":
            after_commit(db, lambda: _publish(queued))
        case "sync":
            after_commit(db, lambda: _execute(queued))
        case "database":
            pass  # workers poll the ledger


def _publish(queued: Sequence[Row[*tuple[Any, ...]]]) -> None:
    # A delayed run is published by a sweeper when it falls due, and a held one when it is admitted.
    due = [run for run in queued if run.run_at <= run.created_at]
    ready = [Message(run.id, run.queue, run.run_at) for run in due if not run.held]
    publisher().submit(ready, held=len(ready) < len(due))


def _execute(queued: Sequence[Row[*tuple[Any, ...]]]) -> None:
    from shared.queue.inline import run_in_caller  # executing a run leads back here, for its hooks

    for run_id in sorted(run.id for run in queued):
        run_in_caller(run_id)
