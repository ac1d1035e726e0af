"""The soak's runs with an order, fair turns, a shared limit or a batch, and the checks of what those promise.

Each attempt that commits stores its items, and when it was at work. All workers have this machine's clock.
"""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from sqlalchemy import text

from benchmarks import soak_jobs
from taskflow.database import reading, transaction
from taskflow.history import Run

ORDER_KEYS = 12
#: The fair key with a backlog gets so many runs at the start. The other gets one in each round.
BACKLOG = 60
#: More than are admitted or at work at once, with those that a frozen worker or a stale view of the keys may add.
MOST_PASSING = 12


class Span(NamedTuple):
    run_id: int
    items: list[int]
    began: float
    ended: float


class Policies:
    def __init__(self, dice: random.Random) -> None:
        self._dice = dice
        #: By their items, which count up: each run's id, and its key.
        self.ids: list[int] = []
        self._keys: list[int] = []
        with transaction() as db:
            db.execute(text("CREATE TABLE spans (run_id BIGINT, items INTEGER[], began FLOAT, ended FLOAT)"))

    def dispatch(self, count: int) -> list[int]:
        dice, before = self._dice, len(self.ids)
        with transaction():
            for key in [1] if before else [0] * BACKLOG + [1]:
                self._dispatch(soak_jobs.fair, key, 0.05, "")
            for _ in range(count):
                trouble = dice.choice([""] * 9 + ["raise"])
                job = dice.choice([soak_jobs.ordered, soak_jobs.batched])
                self._dispatch(job, dice.randrange(ORDER_KEYS), dice.choice([0, 0.05]), trouble)
        return self.ids[before:]

    def dispatch_trouble(self, trouble: str) -> list[int]:
        """With others behind it, or beside it."""
        before, job = len(self.ids), self._dice.choice([soak_jobs.ordered, soak_jobs.batched])
        with transaction():
            for each in (trouble, "", ""):
                self._dispatch(job, 0, 0, each)
        return self.ids[before:]

    def broken_promises(self, ledger: Mapping[int, Run]) -> dict[str, list[int]]:
        with reading() as db:
            spans = list(map(Span._make, db.execute(text("SELECT * FROM spans ORDER BY began"))))
        ordered, fair, batches = (
            [each for each in spans if ledger[each.run_id].job == job.name]
            for job in (soak_jobs.ordered, soak_jobs.fair, soak_jobs.batched)
        )
        times = Counter(item for each in spans for item in each.items)
        lines = [[it for it in ordered if self._keys[it.items[0]] == key] for key in range(ORDER_KEYS)]
        pairs = [pair for line in lines for pair in pairwise(line)]
        return {
            "item not applied once": [run_id for item, run_id in enumerate(self.ids) if times[item] != 1],
            "out of order": [b.run_id for a, b in pairs if b.run_id < a.run_id or b.began < a.ended],
            "over the shared limit": _over(soak_jobs.SHARED.concurrency or 0, [*ordered, *batches]),
            "over its job's limit": _over(soak_jobs.fair.policies.concurrency or 0, fair),
            "over the shared rate": _too_often([*ordered, *batches], ledger),
            "not given its turn": [each.run_id for each in fair if self._passing(each, fair, ledger) > MOST_PASSING],
            "batch too large": [each.run_id for each in batches if len(each.items) > soak_jobs.BATCH],
            "never batched": [] if any(len(each.items) > 1 for each in batches) else [0],
        }

    def _dispatch(self, job: Any, key: int, seconds: float, trouble: str) -> None:
        item = len(self.ids)
        self.ids.append(
            job.dispatch((item, trouble)) if job.policies.batch else job.dispatch(item, key, seconds, trouble)
        )
        self._keys.append(key)

    def _passing(self, span: Span, fair: Sequence[Span], ledger: Mapping[int, Run]) -> int:
        """The runs of the backlog that have started while this one was the first of its own key."""
        if not self._keys[span.items[0]] or (run := ledger[span.run_id]).attempt > 1:
            return 0
        earlier = [it.began for it in fair if self._keys[it.items[0]] and it.began < span.began]
        since = max([run.created_at.timestamp(), *earlier])
        return sum(since < it.began < span.began and ledger[it.run_id].attempt == 1 for it in fair)


def _over(most: int, spans: Sequence[Span]) -> list[int]:
    return [each.run_id for each in spans if sum(it.began <= each.began < it.ended for it in spans) > most]


def _too_often(spans: Sequence[Span], ledger: Mapping[int, Run]) -> list[int]:
    """By their claims, at which a rate counts."""
    rate = soak_jobs.SHARED.rate
    assert rate is not None
    starts = sorted((at.timestamp(), each.run_id) for each in spans if (at := ledger[each.run_id].started_at))
    apart = zip(starts, starts[rate.starts :], strict=False)
    return [run_id for (first, _), (last, run_id) in apart if last - first < rate.seconds]
