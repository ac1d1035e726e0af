"""Refusing a part that would wait, by its order key, for the workflow that waits for it."""

from collections.abc import Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from taskflow.base.errors import Permanent
from taskflow.database import lock
from taskflow.database.schema import among
from taskflow.jobs.limit_keys import current_spelling, spellings
from taskflow.ledger.ancestry import ancestors, parts_of
from taskflow.ledger.order import heads
from taskflow.ledger.requests import Request
from taskflow.ledger.tables import LIVE, runs

_KEYS = select(runs.c.id, runs.c.job, runs.c.order_key)
#: A job, and one of its order keys.
Order = tuple[str, str]


def refuse_to_wait_for_itself(db: Session, run_id: int, step: str, parts: Iterable[Request]) -> None:
    """Also by way of other workflows, whose own parts wait behind this one."""
    if not (wanted := {(each.job, current_spelling(each.order_key)) for each in parts if each.order_key}):
        return
    mine = db.execute(_KEYS.where(among(runs.c.id, "ids", [run_id, *ancestors(db, run_id)])))
    if not (held := {(job, current_spelling(key)): its_id for its_id, job, key in mine if key}):
        return
    lock(db, "parts with order keys")  # or two that close a circle together would each miss the other
    seen: set[Order] = set()
    while wanted:
        if circular := wanted & held.keys():
            raise Permanent(
                f"A part of {step!r} would wait for ever: by its order key it is behind run {held[min(circular)]} of "
                f"{min(circular)[0]}, which is waiting for that part. Give the part another key, or dispatch it."
            )
        seen |= wanted
        wanted = _awaited_by_the_heads(db, wanted) - seen


def _awaited_by_the_heads(db: Session, orders: set[Order]) -> set[Order]:
    level: list[int] = []
    for job in {job for job, _ in orders}:
        keys = [each for name, key in orders if name == job for each in spellings(key)]
        level += [each.run.id for each in heads(db, job, keys) if each.has_turn]
    found: set[Order] = set()
    while level:
        parts = db.execute(_KEYS.where(parts_of(db, level), LIVE)).all()
        found |= {(job, current_spelling(key)) for _, job, key in parts if key}
        level = [each.id for each in parts]
    return found
