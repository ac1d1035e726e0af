"""Who goes first: queues are drawn by weight, and within one it is priority, then fair turns, and then time."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sqlalchemy import select

from taskflow.admission.policy import Situation
from taskflow.database import upsert
from taskflow.database.schema import among
from taskflow.hosting import settings
from taskflow.jobs.limit_keys import PREFIX, current_spelling
from taskflow.ledger.limit_tables import keys
from taskflow.ledger.lines import Waiter
from taskflow.ledger.run_keys import keys_in

_LAST_TURNS = select(keys.c.name, keys.c.key, keys.c.last_turn).where(among(keys.c.name, "names"))
#: A job, a queue and a priority.
Lane = tuple[str, str, int]


class Turns:
    """The fair keys of a lane go round in the order of their spelling. The ledger knows which was served last."""

    def __init__(self, situation: Situation) -> None:
        self._db = situation.db
        self._fair = {name for name, job in situation.jobs.items() if job.policies.fair_key}
        self._is_rotating = bool(self._fair and settings().app_previous_keys)
        self._last: dict[Lane, str] = {}
        given = {"names": [f"turns {each}" for each in self._fair]}
        for name, lane, last in self._db.connection().execute(_LAST_TURNS, given) if self._fair else ():
            self._last[name.split()[1], lane.split()[0], int(lane.split()[1])] = last

    def by_source(self, runs: Iterable[Waiter]) -> dict[tuple[str, str], list[Waiter]]:
        """For each job and queue, in their order."""
        sources: dict[tuple[str, str], list[Waiter]] = defaultdict(list)
        for run in sorted(runs, key=lambda run: (-run.priority, run.run_at, run.id)):
            sources[run.job, run.queue].append(run)
        return {source: self._in_turns(them) if source[0] in self._fair else them for source, them in sources.items()}

    def in_order(self, runs: Iterable[Waiter], weights: Mapping[str, int]) -> Iterator[Waiter]:
        """Each turn is drawn, which needs no record of those that other workers have given."""
        lines = [deque(each) for each in self.by_source(runs).values()]
        while len(lines := [each for each in lines if each]) > 1:
            queues = sorted({each[0].queue for each in lines})
            [queue] = random.choices(queues, [weights.get(each, 1) for each in queues])
            theirs = [each for each in lines if each[0].queue == queue]
            highest = max(each[0].priority for each in theirs)
            yield random.choice([each for each in theirs if each[0].priority == highest]).popleft()
        yield from lines[0] if lines else ()

    def note(self, admitted: Iterable[Waiter]) -> None:
        last = {(run.job, run.queue, run.priority): run for run in admitted if run.job in self._fair}
        rows = [
            {"name": f"turns {job}", "key": f"{queue} {priority}", "last_turn": self.key_of(run)}
            for (job, queue, priority), run in last.items()
        ]
        if rows:
            new = upsert(keys)
            noting = new.on_conflict_do_update(
                index_elements=["name", "key"], set_={"last_turn": new.excluded.last_turn}
            )
            self._db.connection().execute(noting, rows)

    def key_of(self, run: Waiter) -> str:
        key = keys_in(run.keys).fair or ""
        return (current_spelling(key) if self._is_rotating else key).removeprefix(PREFIX)  # it need never be read

    def _in_turns(self, runs: list[Waiter]) -> list[Waiter]:
        rounds, places = Counter[tuple[int, str]](), list[tuple[Any, ...]]()
        for run in runs:
            rounds[its := (run.priority, key := self.key_of(run))] += 1
            was_served = key <= self._last.get((run.job, run.queue, run.priority), "")
            places.append((-run.priority, rounds[its], was_served, key, run))
        return [each[-1] for each in sorted(places)]
