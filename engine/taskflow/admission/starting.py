"""What the policies ask of a claim: its limits are not stopped, its start is counted, and its batch is filled."""

from collections.abc import Sequence

from sqlalchemy.orm import Session

from taskflow.admission.policy import Situation
from taskflow.admission.rate import Rate
from taskflow.admission.stops import Stops
from taskflow.database.bounded import bounded_reading
from taskflow.jobs.definition import Job, known_jobs
from taskflow.ledger import starts
from taskflow.ledger.batches import filled
from taskflow.ledger.bookmarks import LONG_AGO
from taskflow.ledger.claiming import unclaim
from taskflow.ledger.claims import Claim
from taskflow.ledger.gating import send_back
from taskflow.ledger.limit_tables import shared_name
from taskflow.ledger.lines import Waiter
from taskflow.ledger.run_keys import keys_in


def limited_jobs(*, counting_starts: bool = False) -> set[str]:
    jobs = known_jobs().items()
    return {name for name, job in jobs if (job.policies.counts_starts if counting_starts else job.policies)}


def start(db: Session, claims: list[Claim], worker: str) -> list[Claim]:
    """In the transaction that claims them. Returns those that may start."""
    if not (counted := _counted(claims)):
        return claims
    situation = Situation(db, counted.values())
    # Their limit was paused or postponed after they were admitted.
    if stopped := _stopped(situation, claims):
        back = unclaim(db, stopped)
        send_back(db, stopped)
        claims = [each for each in claims if (each.run_id, each.token) not in back]
    note_starts(db, claims, situation)
    return [with_its_batch(db, each, worker) if each.job in counted else each for each in claims]


def is_stopped(claim: Claim) -> bool:
    """For a start that is late: whether one of its limits has been paused or postponed since its claim."""
    if not (keys_in(claim.keys).limits and (counted := _counted([claim]))):
        return False
    with bounded_reading() as db:
        return bool(_stopped(Situation(db, counted.values()), [claim]))


def with_its_batch(db: Session, claim: Claim, worker: str) -> Claim:
    job = known_jobs().get(claim.job)
    if claim.members or not (job and job.policies.batch and claim.gate):
        return claim
    return filled(db, claim, worker, size=job.policies.batch, shape=job.signature.shape)


def note_starts(db: Session, claims: Sequence[Claim], situation: Situation | None = None) -> None:
    situation, started = situation or Situation(db, _counted(claims).values()), []
    for claim in (each for each in claims if each.gate and each.job in situation.jobs):
        for bucket in Rate.buckets(situation.jobs[claim.job], _as_waiter(claim)):
            if rate := situation.terms(bucket.name, is_shared=bucket.is_shared).rate:
                name = shared_name(bucket.name) if bucket.is_shared else bucket.name
                started.append(
                    (claim, name, (bucket.key if bucket.is_shared else claim.rate_key) or None, rate.seconds)
                )
    starts.note(db, started)


def take_back_starts(db: Session, claims: Sequence[Claim]) -> None:
    """In the transaction that hands them back unstarted."""
    jobs = _counted(claims)
    if counted := [each for each in claims if each.gate and each.job in jobs]:
        shared = {shared_name(name) for each in counted for name, _ in keys_in(each.keys).limits}
        starts.take_back(db, {*jobs, *shared}, counted)
        send_back(db, counted)  # since others may have been let in on their places while they waited to start


def _stopped(situation: Situation, claims: Sequence[Claim]) -> list[Claim]:
    jobs = situation.jobs
    buckets = {it.run_id: list(Stops.buckets(jobs[it.job], _as_waiter(it))) for it in claims if it.job in jobs}
    rooms = Stops(situation).rooms({each for its_own in buckets.values() for each in its_own})
    return [it for it in claims if not all(rooms[each] for each in buckets.get(it.run_id, ()))]


def _counted(claims: Sequence[Claim]) -> dict[str, Job[...]]:
    if not (names := {each.job for each in claims if each.gate}):
        return {}
    return {name: job for name, job in known_jobs().items() if name in names and job.policies.counts_starts}


def _as_waiter(it: Claim) -> Waiter:
    return Waiter(it.run_id, it.job, it.gate or "", it.rate_key, it.keys, it.order_key, it.queue, 0, LONG_AGO)
