"""Which runs are one worker's business."""

from collections.abc import Collection

from sqlalchemy import true

from taskflow.admission.reconcile import awaits_its_gate
from taskflow.base.options import count, queue_name, queue_weights
from taskflow.hosting import current_host
from taskflow.jobs.definition import known_jobs
from taskflow.ledger.backlog import may_start
from taskflow.ledger.tables import IS_SUSPECT, QUEUED, runs, state_guard


class Scope:
    def __init__(self, threads: int, named: Collection[str]) -> None:
        """`named` is what was given to --queues."""
        self.threads = count("--threads", threads)
        self.weights = queues = queue_weights(named)
        #: Empty for all.
        self.queues = set(queues)
        slow = set(map(queue_name, current_host().slow_queues))
        self.kept_from = sorted(slow) if threads > 1 and not (self.queues and self.queues <= slow) else []
        self.served = runs.c.queue.in_(sorted(queues)) if queues else true()
        startable = may_start(known_jobs()) & ~awaits_its_gate()
        # A run that has lost a worker may be what killed it, so it never starts beside one that has not.
        # A single thread has nothing beside it.
        self.isolates = threads > 1
        #: True of a queued run that it may start now.
        self.ordinary = startable & ~runs.c.suspect if self.isolates else startable
        #: True of one that waits for its quarantine.
        self.suspect = IS_SUSPECT & state_guard(QUEUED) & startable & self.served

    def serves(self, queue: str) -> bool:
        return not self.queues or queue in self.queues
