"""A worker's Run stage: where attempts execute. `choosing.py` gives each to one of three runners.

threads.py   Dramatiq's threads, for plain functions
loop.py      the event loop, for `async def`, with the threads of `helpers.py`
children.py  a process for each attempt: `fork_server.py` forks it, `child.py` runs in it, and `relay.py` listens to it
"""

from collections.abc import Callable
from typing import Protocol

from taskflow.jobs.attempt import Attempt
from taskflow.ledger.claims import Ending, Outcome, cut_short, not_started

OnFree = Callable[[Attempt], None]
BROKEN = Outcome(Ending.FAILED, "The engine failed as it ran the job. The worker's log says how.")


class Runner(Protocol):
    """It executes an attempt with `jobs/executor.py`. Whoever calls `Attempt.end` first stops it, with its outcome."""

    def start(self, attempt: Attempt, on_free: OnFree) -> None:
        """It must not wait. It calls `on_free` once the attempt has an outcome, and nothing of it runs any more."""


def shut_down(attempt: Attempt) -> None:
    outcome = cut_short(attempt.claim, "The worker shut down before the job had finished.")
    attempt.end(outcome, if_unstarted=not_started("its worker shut down"))
