"""A worker's Complete stage: the attempts that have ended in this process, until the ledger has their outcome."""

from collections.abc import Callable, Sequence

from taskflow.database.errors import affects_every_row
from taskflow.database.failure_log import FailureLog
from taskflow.jobs.attempt import Attempt
from taskflow.worker.outcomes import log_ending, store_alone

RETRY_SECONDS = 1
#: However many rows are locked, a round spends about this long on them.
ROUND_SECONDS = 0.2


class Completer:
    """Any thread may use it, and none waits for another: storing an outcome twice changes nothing."""

    def __init__(self, on_stored: Callable[[Attempt], None], clock: Callable[[], float]) -> None:
        self._on_stored, self._clock = on_stored, clock
        self._together: dict[Attempt, None] = {}
        #: Those that a shared transaction failed for, each with the time of its next try alone.
        self._apart: dict[Attempt, float] = {}
        self._failures: dict[Attempt, FailureLog] = {}
        #: Stored while their job ran on. The ledger must also be told when it has stopped.
        self._interrupted: set[Attempt] = set()

    def __bool__(self) -> bool:
        return bool(self._together or self._apart or self._stopped())

    def attempts(self) -> set[Attempt]:
        return {*self._together.copy(), *self._apart.copy(), *self._interrupted.copy()}

    def add(self, attempt: Attempt) -> None:
        self._together[attempt] = None

    def batch(self) -> list[Attempt]:
        """Those to store in the next shared transaction."""
        self._together.update(dict.fromkeys(each for each in self._stopped() if each not in self._apart))
        return list(self._together.copy())

    def stored(self, attempt: Attempt, state: str | None) -> None:
        if attempt in self._interrupted:
            self._interrupted.discard(attempt)
        else:
            log_ending(attempt, state)
            if attempt.interrupted:
                self._interrupted.add(attempt)
        for waiting in (self._together, self._apart, self._failures):
            waiting.pop(attempt, None)
        self._on_stored(attempt)

    def set_apart(self, attempts: Sequence[Attempt]) -> None:
        for attempt in attempts:
            self._apart.setdefault(attempt, 0)
            self._together.pop(attempt, None)

    def store_those_apart(self) -> None:
        began = self._clock()
        for attempt, due in sorted(self._apart.copy().items(), key=lambda item: item[1]):
            if due > began or self._clock() - began > ROUND_SECONDS:
                return
            try:
                self.stored(attempt, store_alone(attempt))
            except Exception as error:
                if affects_every_row(error):
                    raise
                self._apart[attempt] = self._clock() + RETRY_SECONDS
                self._failures.setdefault(attempt, FailureLog(f"store how run {attempt.id} ended")).failed(error)

    def troubles(self, patience: float) -> list[str]:
        return [trouble for each in self._failures.copy().values() if (trouble := each.lasting(patience))]

    def _stopped(self) -> list[Attempt]:
        return [each for each in self._interrupted.copy() if not each.running]
