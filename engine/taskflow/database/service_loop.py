"""A service loop: one part of a process's upkeep, with a thread and a deadline of its own."""

import threading
import time
from collections.abc import Callable

from redis import RedisError
from sqlalchemy.exc import SQLAlchemyError

from taskflow.base.deadlines import awake_seconds
from taskflow.base.errors import Refused
from taskflow.database.errors import cause_of, is_contention
from taskflow.database.pools import Pool, UpkeepPool
from taskflow.hosting.logs.background import BackgroundLog

DEADLINE_SECONDS = 10
RETRY_SECONDS = 0.25
#: A round, which returns how many seconds may pass before the next.
Round = Callable[[], float]
log = BackgroundLog("taskflow.upkeep")
#: Meeting another transaction's lock is normal, unless it goes on for longer than this.
CONTENTION_SECONDS = 2


class FailureLog:
    """For work that is tried again and again, and may fail for hours. It logs as that starts, and as it ends."""

    def __init__(self, doing: str) -> None:
        self.doing = doing
        self._since: float | None = None
        self._cause = ""
        self._logged = False

    def failed(self, error: Exception) -> None:
        self._cause = cause_of(error)
        self._since = self._since or time.monotonic()
        if not self._logged and (not is_contention(error) or self.lasting(CONTENTION_SECONDS)):
            self._logged = True
            unexpected = None if isinstance(error, SQLAlchemyError | RedisError | Refused) else error
            log.error("Cannot %s; trying on: %s", self.doing, self._cause, exc_info=unexpected)

    def succeeded(self) -> None:
        if self._logged:
            log.info("Able to %s again.", self.doing)
        self._since, self._logged = None, False

    def lasting(self, seconds: float) -> str | None:
        """What is wrong, as a phrase, if it has been wrong for this long."""
        since = self._since
        return f"cannot {self.doing}: {self._cause}" if since and time.monotonic() - since >= seconds else None


class ServiceLoop:
    def __init__(self, doing: str, *, deadline: float = DEADLINE_SECONDS, plan_once: bool = False) -> None:
        """`doing` completes the sentence "It cannot ...". No statement may take longer than `deadline`."""
        self.failures = FailureLog(doing)
        self.pool: Pool = UpkeepPool(deadline, plan_once=plan_once)
        #: Set by the first round that succeeds, by when the connection for its limits is open.
        self.ready = threading.Event()
        self.ran_out_of_memory = False
        self._deadline = deadline
        self._came_round_at = awake_seconds()
        self._woken = threading.Event()
        self._stopped = False
        self._thread: threading.Thread | None = None

    def start(self, one_round: Round) -> None:
        self._thread = threading.Thread(target=self._repeat, args=(one_round,), name=self.failures.doing, daemon=True)
        self._thread.start()

    def perform(self, one_round: Round) -> float:
        """One round, in the calling thread. A failure is logged, and asks for another round soon."""
        self._woken.clear()
        try:
            with self.pool.in_use():
                rest = one_round()
        except Exception as error:
            self.ran_out_of_memory |= isinstance(error, MemoryError)
            self.failures.failed(error)
            self._woken.clear()  # or whatever keeps waking it would make it spin
            return RETRY_SECONDS
        else:
            self.failures.succeeded()
            self.ready.set()
            return rest
        finally:
            self._came_round_at = awake_seconds()

    def rest(self, seconds: float) -> None:
        self._woken.wait(seconds)

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def stop(self) -> None:
        self._stopped = True
        self.wake()
        if self._thread:
            self._thread.join(self._deadline)
        self.pool.close()

    def is_stuck(self, patience: float) -> bool:
        """Whether something other than the database has kept it waiting, which no deadline ends."""
        return awake_seconds() - max(self._came_round_at, self.pool.used_at) > self._deadline + patience

    def trouble(self, patience: float) -> str | None:
        if self.is_stuck(patience):
            return f"cannot {self.failures.doing}: that thread is stuck"
        return self.failures.lasting(patience)

    def _repeat(self, one_round: Round) -> None:
        while not self._stopped:
            rest = self.perform(one_round)
            if not self._stopped:
                self.rest(rest)
