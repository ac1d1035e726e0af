"""`order_key`: of a key's runs, only its head may be admitted."""

from collections.abc import Collection

from sqlalchemy.orm import Session

from taskflow.jobs.limit_keys import current_spelling, spellings
from taskflow.ledger.lines import Waiter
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
