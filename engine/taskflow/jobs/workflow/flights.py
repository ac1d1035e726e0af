"""An async step on its way, from when a task awaits it until the task goes on."""

import asyncio
import math
import time
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from taskflow import clock
from taskflow.jobs.workflow.actions import Action
from taskflow.jobs.workflow.step import Pending

#: While other steps run, a wait is looked at this often.
POLL_SECONDS = 0.25
TICK_SECONDS = 0.01


class State(Enum):
    """In each but `BUSY`, it waits for its turn."""

    NEW = auto()
    BUSY = auto()
    PARKED = auto()
    ENDED = auto()


@dataclass(eq=False)
class Flight:
    action: Action
    task: asyncio.Task[Any] | None
    #: How many of the workflow's timers had fired as it began.
    fired: int
    state: State = State.BUSY
    since: float = 0
    pending: Pending | None = None
    turn: asyncio.Future[None] | None = None

    @property
    def position(self) -> int | None:
        """The one that an earlier pass recorded."""
        step = self.action.step
        return step.recorded.position if step.is_replayed and step.recorded else None

    def order(self) -> tuple[float, float]:
        """Among those that have ended."""
        step = self.action.step
        ended_at = self.action.ended_at or (step.recorded and step.recorded.finished_at)
        return self.position or step.position or math.inf, ended_at.timestamp() if ended_at else 0

    def seconds_to_rest(self) -> float:
        """Until a parked one is to look again whether its wait is over."""
        rested, until = time.monotonic() - self.since, self.pending and self.pending.until
        left = (until - clock.now()).total_seconds() if until else math.inf
        return max(min(POLL_SECONDS - rested, left), TICK_SECONDS - rested)
