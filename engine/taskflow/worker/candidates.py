"""The statements with which a worker claims some of the queued runs."""

from sqlalchemy import Select
from sqlalchemy.orm import Session

from taskflow.database.autocommit import execute_alone
from taskflow.database.transactions import ended_if_idle_for
from taskflow.ledger.claiming import claiming, claiming_locked
from taskflow.ledger.claims import CLAIM_COLUMNS, Claim
from taskflow.ledger.messages.redis_queues import Message
from taskflow.ledger.tables import runs

#: A job may take the GIL while the runs to claim ahead are locked. After this long, the database frees them.
IDLE_SECONDS = 1


class Candidates:
    """The runs that `ids` selects, except those that someone else has locked."""

    def __init__(self, ids: Select[int], worker: str) -> None:
        self._claim = claiming(ids, worker)
        self._claim_locked = claiming_locked(worker)
        next_attempt = [each + 1 if each is runs.c.attempt else each for each in CLAIM_COLUMNS]
        columns = ids.with_only_columns(*next_attempt, runs.c.run_at, runs.c.priority)
        self._lock = columns.where(ended_if_idle_for(IDLE_SECONDS)).with_for_update(skip_locked=True, of=runs)

    def claim(self, db: Session, **parameters: object) -> list[Claim]:
        return list(map(Claim._make, db.connection().execute(self._claim, parameters).all()))

    def claim_alone(self, **parameters: object) -> list[Claim]:
        """With no transaction."""
        return list(map(Claim._make, execute_alone(self._claim, parameters)))

    def lock(self, db: Session, **parameters: object) -> list[tuple[Claim, Message]]:
        """What each one's claim would be, and its place in its queue."""
        rows = db.connection().execute(self._lock, parameters).all()
        return [(claim := Claim._make(row[:-2]), Message(claim.run_id, claim.queue, *row[-2:])) for row in rows]

    def claim_locked(self, db: Session, at_once: list[Claim], ahead: list[Claim]) -> None:
        if ids := [claim.run_id for claim in (*at_once, *ahead)]:
            db.connection().execute(self._claim_locked, {"ids": ids, "at_once": ids[: len(at_once)]})
