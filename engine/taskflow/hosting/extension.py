"""What a feature adds to the engine's own alerts, metrics, checks, commands, pruning and migrations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import click
from sqlalchemy import Connection
from sqlalchemy.orm import Session

#: For each: what is wrong, and what to do about it.
Problems = Iterable[tuple[str, str]]


@dataclass(frozen=True)
class Finding:
    """One thing that needs attention."""

    #: One incident lasts for as long as there is a finding with its key.
    key: str
    title: str
    cause: str
    remedy: str
    #: Where to look, below the dashboard's own path.
    page: str = ""
    #: Whether it is worth an alert at once, or only when it outlasts what a restart takes.
    urgent: bool = False
    #: The jobs, entries or queues concerned. A new one is news, even while the incident lasts.
    subjects: Sequence[str] = ()
    #: Whether it tends to come and go, so that a second incident should be slow to end.
    flaps: bool = False


class Check(NamedTuple):
    """One line of `taskflow doctor`."""

    name: str
    find: Callable[[], Problems]
    needs_database: bool = True


class Extension:
    """It knows no framework, so one subclass fits any host, as in `class Shop(Invoices, TaskFlow)`."""

    #: The keys that `findings` can yield, so that their metric is there before they do.
    finding_keys: Sequence[str] = ()
    #: By a job's name, an entry whose pause also stops all the entries of that job, added ones too.
    paused_with: Mapping[str, str] = {}

    def findings(self, db: Session) -> Iterable[Finding]:
        """The dashboard and the metrics ask this too, so it must be quick."""
        return ()

    def confirms(self, finding: Finding) -> bool:
        """Asked before a finding counts towards an alert. It may take its time."""
        return True

    def checks(self) -> Iterable[Check]:
        return ()

    def gauges(self, db: Session) -> Iterable[tuple[str, str, float]]:
        """Further metrics: each one's name, meaning and value."""
        return ()

    def worker_details(self) -> Mapping[str, Any]:
        """What each worker adds to its lease once a minute, for a check to compare."""
        return {}

    def commands(self) -> Iterable[click.Command]:
        """Further commands for `taskflow`."""
        return ()

    def prune(self, days: int) -> Mapping[str, int]:
        """Delete its own history along with the engine's. Returns how many of what were deleted."""
        return {}

    def pending_migrations(self, connection: Connection) -> list[str]:
        """Of its own tables, if `taskflow migrate` is to bring those up to date too."""
        return []

    def migrate(self, connection: Connection) -> None:
        """Called before the engine's own migrations, in their transaction."""
