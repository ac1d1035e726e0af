"""Who goes first: queues are drawn by weight, and within one it is priority, then fair turns, and then time."""

import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial

from sqlalchemy import Insert, select

from taskflow.admission.fronts import Front, Fronts, Source
from taskflow.admission.policy import Situation
from taskflow.database import on_postgresql, upsert
from taskflow.database.schema import among
from taskflow.ledger.limit_tables import keys

_LAST_TURNS = select(keys.c.name, keys.c.key, keys.c.last_turn).where(among(keys.c.name, "names"))


class Turns:
    """The fair keys of a lane go round in the order of their spelling. The ledger knows which was served last."""

    def __init__(self, situation: Situation) -> None:
        self._db = situation.db
        names = [_name(name) for name, job in situation.jobs.items() if job.policies.fair_key]
        rows = self._db.connection().execute(_LAST_TURNS, {"names": names}) if names else ()
        self._last: dict[tuple[str, str], str] = {(name, lane): last for name, lane, last in rows}

    def last(self, source: Source, priority: int) -> str:
        return self._last.get((_name(source[0]), f"{source[1]} {priority}"), "")

    def in_order(self, fronts: Fronts, weights: Mapping[str, int]) -> Iterator[Front]:
        """Each turn is drawn, which needs no record of those that other workers have given."""
        lines = [deque(fronts.in_order(each, partial(self.last, each))) for each in fronts.sources()]
        while len(lines := [each for each in lines if each]) > 1:
            queues = sorted({each[0].run.queue for each in lines})
            [queue] = random.choices(queues, [weights.get(each, 1) for each in queues])
            theirs = [each for each in lines if each[0].run.queue == queue]
            highest = max(each[0].run.priority for each in theirs)
            yield random.choice([each for each in theirs if each[0].run.priority == highest]).popleft()
        yield from lines[0] if lines else ()

    def note(self, admitted: Iterable[Front]) -> None:
        last = {(it.run.job, it.run.queue, it.run.priority): it.fair_key for it in admitted if it.fair_key}
        rows = [
            {"name": _name(job), "key": f"{queue} {priority}", "last_turn": key}
            for (job, queue, priority), key in last.items()
        ]
        if rows:
            self._db.connection().execute(_noting(on_postgresql()), rows)


def _name(job: str) -> str:
    return f"turns {job}"


@cache
def _noting(_on_postgresql: bool) -> Insert:
    new = upsert(keys)
    return new.on_conflict_do_update(index_elements=["name", "key"], set_={"last_turn": new.excluded.last_turn})
