"""`order_key`: of a key's runs, only its head may be admitted."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from sqlalchemy.orm import Session

from taskflow.jobs.definition import known_jobs
from taskflow.jobs.limit_keys import current_spelling, spellings
from taskflow.ledger.claims import Claim
from taskflow.ledger.gating import let_in
from taskflow.ledger.lines import Waiter
from taskflow.ledger.messages.redis_queues import Message
from taskflow.ledger.order import Head, heads, still_stopping


def heads_by_key(db: Session, job: str, keys: Collection[str], shape: str = "") -> dict[str, Head]:
    """While the installation's key is rotated, one order key has a head for each of its spellings."""
    found: dict[str, Head] = {}
    all_heads = heads(db, job, {each for key in keys for each in spellings(key)}, shape)
    for head in sorted(all_heads, key=lambda each: (not each.has_turn, each.run.id)):
        found.setdefault(current_spelling(head.run.order_key or ""), head)
    return found


def next_in_order(db: Session, job: str, keys: Collection[str], shape: str) -> list[Waiter]:
    ready = {key: head.run for key, head in heads_by_key(db, job, keys, shape).items() if head.may_be_admitted}
    stopping = set(map(current_spelling, still_stopping(db, job))) if ready else set()
    return [run for key, run in ready.items() if key not in stopping]


def pass_turns(db: Session, done: Iterable[Claim]) -> dict[int, Message]:
    """Let in the next run of each one's key, if nothing else can keep that waiting. By the id of the run that is done.

    Only in the transaction that has ended them. Until it commits, they keep their turns for everyone else, so it
    needs no lock.
    """
    by_job: dict[str, dict[str, int]] = defaultdict(dict)
    for each in done:
        if each.order_key:
            by_job[each.job][current_spelling(each.order_key)] = each.run_id
    follows, jobs = {}, known_jobs() if by_job else {}
    for name, keys in by_job.items():
        if jobs[name].policies.is_only_ordered:
            for run in next_in_order(db, name, keys, jobs[name].signature.shape):
                follows[run.id] = keys[current_spelling(run.order_key or "")]
    return {follows[each.run_id]: each for each in let_in(db, list(follows))}
