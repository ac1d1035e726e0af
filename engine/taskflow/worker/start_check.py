"""Whether a claim may still start. Past its window, someone who has had the answer may have cancelled or paused it."""

from collections.abc import Callable

from taskflow.admission.starting import is_stopped
from taskflow.database import cause_of
from taskflow.database.pools import Pool, UpkeepPool
from taskflow.database.service_loop import DEADLINE_SECONDS
from taskflow.hosting.current import per_host
from taskflow.hosting.logs.background import BackgroundLog
from taskflow.ledger.claiming import confirm_start
from taskflow.ledger.claims import Claim
from taskflow.ledger.start_window import StartWindow

log = BackgroundLog(__name__)


@per_host
def _pool() -> Pool:
    """The connections of the claims, since to open one for the jobs takes longer than a window when the GIL is busy."""
    return UpkeepPool(DEADLINE_SECONDS, plan_once=True)


class StartCheck:
    __slots__ = ("_claim", "_clock", "_seconds", "_window", "until")

    def __init__(
        self, claim: Claim, asked_at: float, seconds: float, window: StartWindow, clock: Callable[[], float]
    ) -> None:
        self._claim, self._seconds, self._window, self._clock = claim, seconds, window, clock
        self.until = asked_at + seconds

    def __call__(self, may_wait: bool) -> bool:
        if self._clock() <= self.until:
            return True
        self._window.widen(self._seconds)
        return may_wait and self.renew()

    def renew(self) -> bool:
        """Ask the ledger again if the window has passed, as it does while a child loads the app."""
        if (asked_at := self._clock()) > self.until:
            self._seconds = self._window.seconds()
            try:
                with _pool().in_use():
                    if not is_stopped(self._claim) and confirm_start(self._claim):
                        self.until = asked_at + self._seconds
            except Exception as error:
                log.warning("The claim of run %d could not be confirmed: %s", self._claim.run_id, cause_of(error))
        return self._clock() <= self.until
