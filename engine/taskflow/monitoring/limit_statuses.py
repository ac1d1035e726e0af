"""Each shared limit's terms, use and waiters, for operators."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy.orm import Session

from taskflow.admission.concurrency import Concurrency
from taskflow.admission.limit_control import with_every_limit
from taskflow.admission.policy import Situation, Terms
from taskflow.admission.rate import Rate
from taskflow.jobs.limit_keys import current_spelling
from taskflow.ledger.limit_runs import queued_under
from taskflow.ledger.shared_limits import postponed


@dataclass
class KeyUse:
    #: A live run that has the key, which itself is stored only as a hash.
    run: int | None = None
    running: int = 0
    starts: int = 0
    waiting: int = 0
    postponed_until: datetime | None = None


@dataclass(frozen=True)
class LimitStatus:
    name: str
    #: Whether the terms hold for each key. The figures are then the sums of all keys.
    by_key: bool
    concurrency: int | None
    rate: str | None
    #: Whether an operator's terms stand in for the code's.
    changed: bool
    #: The places that attempts hold. A batch has one.
    running: int
    #: In the rate's window. None are counted while there is no rate.
    starts: int | None
    #: The queued runs that are due, whatever they wait for.
    waiting: int
    paused: bool
    postponed_until: datetime | None
    postponed_keys: int
    busiest_key: KeyUse | None
    jobs: list[str]


def limit_statuses(db: Session) -> list[LimitStatus]:
    """A limit that is used both for all and by a key counts twice over, and so has two."""
    situation = with_every_limit(db)
    return [each for name in sorted(situation.limits) for each in _statuses(situation, name)]


def after_pause(name: str, *, changed: bool) -> str:
    return f"The limit {name} is paused." if changed else f"The limit {name} was paused already."


def after_resume(name: str, *, changed: bool) -> str:
    return f"The limit {name} is resumed." if changed else f"The limit {name} was neither paused nor postponed."


def after_change(name: str, terms: Terms) -> str:
    said = [terms.concurrency and f"{terms.concurrency:,} at once", terms.rate and f"a rate of {terms.rate}"]
    allowed = " and ".join(each for each in said if each)
    return f"The limit {name} allows {allowed}." if allowed else f"The limit {name} is as the code has it."


def _statuses(situation: Situation, name: str) -> Iterator[LimitStatus]:
    uses, standing, terms = _uses(situation, name), situation.standings[name], situation.terms(name, is_shared=True)
    declared = {it.key is not None for job in situation.jobs.values() for it in job.policies.limits if it.name == name}
    in_use = {bool(key) for key, use in uses.items() if use.run}
    for by_key in sorted(declared | in_use or {False}):
        these = [use for key, use in uses.items() if bool(key) == by_key]
        of_keys = these if by_key else []
        yield LimitStatus(
            name,
            by_key,
            terms.concurrency,
            str(terms.rate) if terms.rate else None,
            changed=bool(standing.concurrency or standing.rate),
            running=sum(each.running for each in these),
            starts=sum(each.starts for each in these) if terms.rate else None,
            waiting=sum(each.waiting for each in these),
            paused=bool(standing.paused_at),
            postponed_until=uses.get("", KeyUse()).postponed_until,
            postponed_keys=sum(bool(each.postponed_until) for each in of_keys),
            busiest_key=max(of_keys, key=lambda each: (each.waiting + each.running, each.starts), default=None),
            jobs=situation.jobs_under(name),
        )


def _uses(situation: Situation, name: str) -> dict[str, KeyUse]:
    uses: dict[str, KeyUse] = defaultdict(KeyUse)
    for bucket, count, first in Concurrency(situation).under_a_limit(name):
        use = uses[bucket.key]
        use.running, use.run = use.running + count, min(first, use.run or first)
    for key, count in Rate(situation).used(name, None, is_shared=True).items():
        if count:
            uses[key].starts = count
    for queued in queued_under(situation.db, name, situation.jobs_under(name)):
        use = uses[current_spelling(queued.key)]
        use.waiting, use.run = use.waiting + queued.due, min(queued.first, use.run or queued.first)
        # Both policies count a run from its admission. More may have been admitted since they were asked.
        use.running, use.starts = max(use.running - queued.admitted, 0), max(use.starts - queued.admitted, 0)
    for key, until in postponed(situation.db, name).items():
        uses[current_spelling(key)].postponed_until = until
    return dict(uses)
