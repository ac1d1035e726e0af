"""All the limits of a job together. A run takes a place under each of them, or under none."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Row
from sqlalchemy.orm import Session

from taskflow.admission.concurrency import Concurrency
from taskflow.admission.policy import Policy
from taskflow.admission.rate import Rate
from taskflow.jobs.definition import Job, known_jobs
from taskflow.ledger.claims import Claim

#: Every kind of limit.
POLICIES: Sequence[type[Policy]] = (Concurrency, Rate)


class Limits:
    def __init__(self, db: Session, job: Job[...], gates: Collection[str]) -> None:
        self.policies = [kind(db, job, gates) for kind in POLICIES]

    def room_at(self, gate: str) -> int:
        return min(each.room_at(gate) for each in self.policies)

    def allow(self, run: Row[*tuple[Any, ...]]) -> bool:
        return all(each.room(getattr(run, each.column)) for each in self.policies)

    def take(self, run: Row[*tuple[Any, ...]]) -> bool:
        if allowed := self.allow(run):
            for each in self.policies:
                each.used[each.bucket(getattr(run, each.column))] += 1
        return allowed

    def parameters(self) -> dict[str, Any]:
        return {name: value for each in self.policies for name, value in each.parameters().items()}


def limited_jobs(*, counting_starts: bool = False) -> set[str]:
    kinds = [kind for kind in POLICIES if kind.counts_starts or not counting_starts]
    return {name for name, job in known_jobs().items() if any(kind.limits(job) for kind in kinds)}


def note_starts(db: Session, claims: Sequence[Claim]) -> None:
    """In the transaction that claims them."""
    jobs = known_jobs() if any(claim.gate for claim in claims) else {}
    for kind in POLICIES if jobs else ():
        if started := [(jobs[claim.job], claim) for claim in claims if claim.gate and kind.limits(jobs[claim.job])]:
            kind.note_starts(db, started)
