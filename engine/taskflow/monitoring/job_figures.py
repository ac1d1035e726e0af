"""How each job has fared: its outcomes, and how long its runs waited and took."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import ceil

from taskflow.ledger.endings import FAILED_ATTEMPT, RUN, WAIT, Tally
from taskflow.ledger.tables import DONE, FAILED
from taskflow.ledger.tallies import ALL_TIME, STRETCHES, first_kept, read_tallies


@dataclass
class Lengths:
    """A histogram."""

    buckets: dict[int, Tally] = field(default_factory=dict)

    @property
    def runs(self) -> int:
        return sum(each.runs for each in self.buckets.values())

    @property
    def seconds(self) -> float:
        return sum(each.milliseconds for each in self.buckets.values()) / 1000

    def up_to(self, seconds: float) -> int:
        return sum(each.runs for bound, each in self.buckets.items() if bound <= seconds * 1000)

    def percentile(self, percent: int) -> float | None:
        """In seconds. The runs of a bucket are taken to lie evenly between its shortest and its longest."""
        rank = ceil(self.runs * percent / 100)
        for _, each in sorted(self.buckets.items()):
            if rank <= each.runs:
                return (each.shortest + (each.longest - each.shortest) * (rank - 1) / max(each.runs - 1, 1)) / 1000
            rank -= each.runs
        return None

    def add(self, tally: Tally) -> None:
        self.buckets[tally.bound] = tally.plus(self.buckets[tally.bound]) if tally.bound in self.buckets else tally


@dataclass
class Figures:
    outcomes: Counter[str] = field(default_factory=Counter)
    wait: Lengths = field(default_factory=Lengths)
    run: Lengths = field(default_factory=Lengths)
    #: Also those that were tried again.
    failed_attempts: int = 0

    def __bool__(self) -> bool:
        return bool(self.outcomes or self.failed_attempts)

    @property
    def attempt_failure_rate(self) -> float | None:
        tried = self.outcomes[DONE] + self.failed_attempts
        return self.failed_attempts / tried if tried else None

    @property
    def failure_rate(self) -> float | None:
        """Among the runs that came to a result."""
        tried = self.outcomes[DONE] + self.outcomes[FAILED]
        return self.outcomes[FAILED] / tried if tried else None

    def add(self, tally: Tally) -> None:
        if tally.measure in (WAIT, RUN):
            (self.wait if tally.measure == WAIT else self.run).add(tally)
        elif tally.measure == FAILED_ATTEMPT:
            self.failed_attempts += tally.runs
        else:
            self.outcomes[tally.measure] += tally.runs


def figures_by_job(now: datetime, width: int = ALL_TIME) -> defaultdict[str, Figures]:
    """Over all the stretches of this width that are kept."""
    found: defaultdict[str, Figures] = defaultdict(Figures)
    for tally in read_tallies(width, since=first_kept(width, now), in_sum=True):
        found[tally.job].add(tally)
    return found


def figures_over_time(job: str, now: datetime, width: int) -> tuple[Figures, dict[datetime, Figures]]:
    """In sum, and for each stretch by its start. The last is still filling."""
    since = first_kept(width, now)
    whole, stretches = Figures(), [Figures() for _ in range(STRETCHES[width])]
    for tally in read_tallies(width, since=since, job=job):
        whole.add(tally)
        # The database's clock may be a little ahead of this one.
        stretches[min((tally.start - since) // width, len(stretches) - 1)].add(tally)
    return whole, {datetime.fromtimestamp(since + index * width, UTC): each for index, each in enumerate(stretches)}
