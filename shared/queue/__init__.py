"""Jobs, and the ledger that keeps every run of them."""

from shared.queue.attempt import current_run
from shared.queue.broker import broker
from shared.queue.errors import Permanent, Postpone, RunFailed, Skip
from shared.queue.jobs import Job, job

__all__ = ["Job", "Permanent", "Postpone", "RunFailed", "Skip", "broker", "current_run", "job"]
