"""A step as one pass sees it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy.orm import Session

from taskflow.base import options
from taskflow.base.errors import BadInput
from taskflow.jobs.workflow.origins import Origin
from taskflow.ledger.steps import Recorded
from taskflow.ledger.workflow_tables import SIGNAL_WAITS, Kind

CALLS = {Kind.STEP, Kind.COMMIT}
WAITS = {Kind.GATHER, Kind.SLEEP, *SIGNAL_WAITS}


@dataclass(eq=False)
class Step:
    name: str
    kind: Kind
    #: A sleep or a signal has none, since it has no effect that a rename could repeat.
    origin: Origin | None
    recorded: Recorded | None
    #: The name of its row, which is its old one if the code has renamed it.
    key: str
    #: The step whose function has reached it.
    inside: "Step | None"
    #: Whether it had ended before this pass.
    is_replayed: bool
    #: These four become the columns of the same names.
    after: int
    position: int | None = None
    timers: int = 0
    cancelled: bool = False
    #: What the workflow was given in place of a value.
    failure: BaseException | None = None
    #: Whether that still lies in a task which nothing awaits, so that no other step can have come of it.
    is_unseen: Callable[[], bool] = bool
    #: Whether it has had tries of its own, so that the job's would add nothing.
    has_tries: bool = False
    #: Gives the further columns to write once the workflow has gone on from its failure, or from cancelling it.
    settle: Callable[[Session], dict[str, Any]] | None = None
    #: Held while it is written, since a thread goes on when the task that waits for it is cancelled.
    writing: threading.RLock = field(default_factory=threading.RLock)

    @property
    def has_ended(self) -> bool:
        return bool(self.recorded and self.recorded.finished_at)

    def is_within(self, other: "Step") -> bool:
        return self.inside is not None and (self.inside is other or self.inside.is_within(other))


class Pending(NamedTuple):
    """What a step that has not ended waits for."""

    step: Step
    reason: str
    until: datetime | None = None
    signals: tuple[str, ...] = ()
    #: The id of the step, if it waits for its parts.
    gathering: int | None = None


def step_name(name: str) -> str:
    if not isinstance(name, str):
        raise BadInput(f'A step needs a name first, as in run.step("load", load), not a {type(name).__name__}.')
    return options.key("A step's name", name)
