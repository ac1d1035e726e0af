"""Claiming the runs that have lost a worker. They go before the rest, since they have had their turn in the queue."""

import socket

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from taskflow.database.transactions import try_lock
from taskflow.ledger.claiming import Candidates
from taskflow.ledger.claims import Claim
from taskflow.ledger.tables import IS_SUSPECT, RUNNING, runs, state_guard
from taskflow.worker.room import Room
from taskflow.worker.scope import Scope


class Suspects:
    """A container's limit kills all its processes at once. So a run in quarantine is the only suspect on its host."""

    def __init__(self, worker: str, scope: Scope) -> None:
        #: Set by a sweep, in its own thread.
        self.are_waiting = False
        self._host, self._scope = socket.gethostname(), scope
        in_order = (runs.c.quarantined, runs.c.priority.desc(), runs.c.run_at, runs.c.id)
        waiting = select(runs.c.id).where(scope.suspect).order_by(*in_order)
        self._any = Candidates(waiting.limit(bindparam("most")), worker)
        self._not_slow = Candidates(
            waiting.where(runs.c.queue.not_in(scope.kept_from)).limit(bindparam("most")), worker
        )
        here = runs.c.worker.startswith(f"{self._host}:", autoescape=True)
        self._running = select(runs.c.quarantined).where(IS_SUSPECT, state_guard(RUNNING), here)

    def claim(self, room: Room, db: Session) -> list[Claim]:
        self.are_waiting = False
        if not try_lock(db, f"suspects on {self._host}") or any(running := db.scalars(self._running).all()):
            return []
        claims: list[Claim] = []
        for candidates in (self._any, self._not_slow):  # the first may find only runs whose slow queue has no room
            waiting = candidates.lock(db, most=room.threads)
            allowed = [each for each in waiting if not each.quarantined] or ([] if running or claims else waiting[:1])
            candidates.claim_locked(db, taken := list(filter(room.take, allowed)), [])
            claims += taken
            if taken == allowed:
                break
        return claims
