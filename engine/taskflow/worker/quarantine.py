"""Where a quarantine's next runs come from."""

import time
from collections.abc import Iterable, Mapping, Sequence

from sqlalchemy import select

from taskflow.database import reading
from taskflow.database.schema import among
from taskflow.ledger.claiming import Candidates
from taskflow.ledger.claims import Claim
from taskflow.ledger.tables import runs
from taskflow.worker.claimer import Claiming
from taskflow.worker.scope import Scope


class SuspectClaimer:
    """The runs that have lost a worker.

    One on its last try runs with no other, so that the guilty one cannot use up the tries of the innocent.
    """

    def __init__(self, worker: str, scope: Scope) -> None:
        self._threads = scope.threads
        #: When it last had a run, or saw one waiting.
        self.needed_at = time.monotonic()
        last_try = runs.c.failures + 1 >= runs.c.tries
        self._next = (
            select(runs.c.id, last_try).where(scope.suspect).order_by(last_try, runs.c.priority.desc(), runs.c.run_at)
        )
        self._named = Candidates(select(runs.c.id).where(among(runs.c.id, "ids"), scope.suspect), worker)

    def notice(self, queues: Mapping[str, Iterable[int]]) -> bool:
        return False

    def choose(self, busy: Sequence[Claim]) -> Claiming | None:
        with reading() as db:
            waiting = db.execute(self._next.limit(self._threads - len(busy))).all()
        if busy or waiting:
            self.needed_at = time.monotonic()
        ids = [run_id for run_id, last_try in waiting if not last_try]
        if not ids and not busy:
            ids = [run_id for run_id, _ in waiting[:1]]
        if not ids or any(claim.last_try for claim in busy):
            return None
        return lambda db, _alone: (sorted(self._named.claim(db, ids=ids)), [])

    def has_more(self) -> bool:
        return False
