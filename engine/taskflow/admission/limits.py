"""All the limits of a job together. A run takes a place under each of them, or under none."""

from collections.abc import Collection, Iterator, Sequence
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
    for kind, started in _by_policy(claims):
        kind.note_starts(db, started)


def take_back_starts(db: Session, claims: Sequence[Claim]) -> None:
    """In the transaction that hands them back unstarted."""
    for kind, unstarted in _by_policy(claims):
        kind.take_back_starts(db, [claim for _, claim in unstarted])


def _by_policy(claims: Sequence[Claim]) -> Iterator[tuple[type[Policy], list[tuple[Job[...], Claim]]]]:
    jobs = known_jobs() if any(claim.gate for claim in claims) else {}
    for kind in POLICIES if jobs else ():
        if limited := [(job, it) for it in claims if it.gate and (job := jobs.get(it.job)) and kind.limits(job)]:
            yield kind, limited
