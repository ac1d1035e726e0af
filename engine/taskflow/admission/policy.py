"""What a kind of limit must answer."""

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from sqlalchemy import ColumnElement, true
from sqlalchemy.orm import Session

from taskflow.jobs.definition import Job
from taskflow.jobs.limit_keys import current_spelling
from taskflow.ledger.claims import Claim

UNLIMITED = sys.maxsize


class Policy(ABC):
    """One kind of limit, as it stands for one job. While runs are admitted, the job's lock keeps that true."""

    #: The column that has a run's key. Runs of a job that have the same key share the limit.
    column: ClassVar[str]
    #: Leaves out of a gate's line the runs whose key has no room, so that they hide none behind them.
    passes_over: ClassVar[ColumnElement[bool]] = true()
    #: Whether it has to be told of each start. Such a job's runs are never prefetched.
    counts_starts: ClassVar[bool] = False

    def __init__(self, db: Session, job: Job[...], gates: Collection[str]) -> None:
        self.job = job
        self.used: Counter[str] = Counter()
        for key, count in self.usage(db, gates):
            self.used[self.bucket(key)] += count

    @staticmethod
    @abstractmethod
    def limits(job: Job[...]) -> bool:
        """Whether the job has asked for it."""

    @abstractmethod
    def usage(self, db: Session, gates: Collection[str]) -> Sequence[Any]:
        """Pairs of a key and how much of its capacity is used."""

    def bucket(self, key: str | None) -> str:
        """One name for the keys that share a capacity."""
        return current_spelling(key) if key else ""

    @abstractmethod
    def capacity(self, key: str | None) -> int: ...

    def room(self, key: str | None) -> int:
        return max(self.capacity(key) - self.used[self.bucket(key)], 0)

    def room_at(self, gate: str) -> int:
        """The most runs of any keys that it could admit at this gate."""
        return UNLIMITED

    def parameters(self) -> dict[str, Any]:
        """Those of `passes_over`."""
        return {}

    def tidy(self, db: Session) -> None:  # noqa: B027
        """Delete what counts no longer. It is called as runs are admitted."""

    @staticmethod  # noqa: B027
    def note_starts(db: Session, started: Sequence[tuple[Job[...], Claim]]) -> None:
        """In the transaction that claims them, if it `counts_starts`."""

    @staticmethod  # noqa: B027
    def take_back_starts(db: Session, claims: Sequence[Claim]) -> None:
        """In the transaction that hands them back unstarted."""
