"""The runner for `isolated=True` and for suspects: a child process for each attempt. It stops one by killing it."""

import threading
from contextlib import ExitStack
from dataclasses import replace

from taskflow.database import cause_of
from taskflow.database.service_loop import FailureLog
from taskflow.jobs.attempt import Attempt
from taskflow.ledger.claims import Ending, Outcome, not_started
from taskflow.ledger.tables import Cause
from taskflow.worker.runners import OnFree
from taskflow.worker.runners.fork_server import LOAD_SECONDS
from taskflow.worker.runners.forking import Forker
from taskflow.worker.runners.relay import RETRY_SECONDS, Relay


class ChildRunner:
    def __init__(self, forker: Forker) -> None:
        self.forker = forker
        self.attempts: set[Attempt] = set()
        self.failures = FailureLog("start a process for an attempt")

    def start(self, attempt: Attempt, on_free: OnFree) -> None:
        attempt.start_its_clock(after=LOAD_SECONDS)
        self.attempts.add(attempt)
        try:
            threading.Thread(target=self._see_through, args=(attempt, on_free), name="child", daemon=True).start()
        except RuntimeError as error:  # at a container's limit on processes
            self._free(attempt, on_free, error)

    def _see_through(self, attempt: Attempt, on_free: OnFree) -> None:
        try:
            with ExitStack() as stack, attempt.output:
                Relay(attempt, self.forker, stack, self.failures).run()
        except Exception as error:
            self._free(attempt, on_free, error)
        else:
            self._free(attempt, on_free)

    def _free(self, attempt: Attempt, on_free: OnFree, error: Exception | None = None) -> None:
        if error:
            self.failures.failed(error)
            unstarted = not_started(f"no process could be started for it: {cause_of(error)}")
            lost = Outcome(Ending.LOST, "The worker lost touch with its process", cause_of(error), cause=Cause.LOST)
            attempt.end(lost, if_unstarted=replace(unstarted, delay=RETRY_SECONDS))
        self.attempts.discard(attempt)
        on_free(attempt)
