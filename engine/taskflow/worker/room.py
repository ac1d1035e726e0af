"""What a worker's process can still start, as one round of claims finds it."""

from collections import Counter
from collections.abc import Collection, Sequence

from taskflow.ledger.claims import Claim
from taskflow.ledger.leases import free_threads
from taskflow.worker.scope import Scope


class Room:
    def __init__(self, scope: Scope, busy: Sequence[Claim], async_at_once: int) -> None:
        self._scope = scope
        on_threads = [each for each in busy if not scope.is_async(each)] if scope.async_jobs else busy
        #: How many threads each queue has.
        self.used = Counter(each.queue for each in on_threads)
        self.threads = max(scope.threads - len(on_threads), 0)
        left = scope.async_runs - (len(busy) - len(on_threads))
        self.async_runs = max(min(left, async_at_once), 0) if scope.async_jobs else 0

    def of_kind(self, is_async: bool, queue: str | None = None) -> int:
        if is_async:
            return self.async_runs
        if queue not in self._scope.kept_from:
            return self.threads
        return max(free_threads(queue, self._scope.threads, self.used, self._scope.kept_from), 0)

    def of_any_kind(self, queues: Collection[str]) -> int:
        """How many runs of these queues fit, whatever their jobs turn out to be."""
        threads = min(self.of_kind(False, queue) for queue in queues)
        return min(threads, self.async_runs) if self._scope.async_jobs else threads

    def take(self, claim: Claim) -> bool:
        if not self.of_kind(is_async := self._scope.is_async(claim), claim.queue):
            return False
        if is_async:
            self.async_runs -= 1
        else:
            self.threads -= 1
            self.used[claim.queue] += 1
        return True
