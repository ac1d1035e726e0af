"""Which runs are one worker's business."""

from collections.abc import Collection

from sqlalchemy import true

from taskflow.admission.reconcile import awaits_its_gate
from taskflow.base.options import count, queue_name, queue_weights
from taskflow.hosting import current_host, settings
from taskflow.jobs.definition import known_jobs, known_shapes
from taskflow.ledger.backlog import may_start
from taskflow.ledger.claims import Claim
from taskflow.ledger.misfits import may_fit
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
        startable = may_start(known_jobs()) & may_fit(known_shapes()) & ~awaits_its_gate()
        #: True of a queued run that it may start now, beside any other.
        self.ordinary = startable & ~runs.c.suspect
        #: True of one that has lost a worker, and may be what killed it.
        self.suspect = IS_SUSPECT & state_guard(QUEUED) & startable & self.served
        self.async_runs = settings().worker_async_runs or self.threads
        self.async_jobs = {name for name, job in known_jobs().items() if job.is_async}
        self.isolated_jobs = {name for name, job in known_jobs().items() if job.isolated}

    def details(self) -> dict[str, object]:
        """For its lease, where others read them."""
        return {
            "threads": self.threads,
            "queues": sorted(self.queues) or None,
            "jobs": sorted(known_jobs()),
            "shapes": known_shapes(),
            "kept_from": self.kept_from,
            "async_runs": self.async_runs,
            "async_jobs": sorted(self.async_jobs),
            "isolated_jobs": sorted(self.isolated_jobs),
            "troubles": [],
        }

    def is_async(self, claim: Claim) -> bool:
        """Whether it counts against `async_runs`. Any other counts against `threads`, even if it has a process."""
        return claim.job in self.async_jobs and not claim.suspect

    def serves(self, queue: str) -> bool:
        return not self.queues or queue in self.queues
