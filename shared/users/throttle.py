"""Counting tries in the database, so that a limit holds across all web processes."""

import hmac
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import case, func, or_, select

from shared.errors import TooMany
from shared.pruning import delete_in_batches
from shared.users.tables import throttles
from taskflow.database import reading, transaction, upsert
from taskflow.database.schema import db_now
from taskflow.hosting.keys import subkey


@dataclass(frozen=True)
class Limit:
    subject: str
    tries: int
    seconds: int

    @property
    def key(self) -> str:
        # People type passwords into the address field, so what they typed is not stored.
        return hmac.new(subkey("throttle"), self.subject.encode(), "sha256").hexdigest()[:32]


def spend(limits: Sequence[Limit]) -> None:
    """Count a try against each limit, or against none if one of them is used up."""
    over = throttles.c.ends_at <= db_now()
    with transaction() as db:
        for limit in limits:
            ends_at = db_now(limit.seconds)
            counted = {
                "hits": case((over, 1), else_=throttles.c.hits + 1),
                "ends_at": case((over, ends_at), else_=throttles.c.ends_at),
            }
            first = upsert(throttles).values(key=limit.key, hits=1, ends_at=ends_at)
            statement = first.on_conflict_do_update(index_elements=[throttles.c.key], set_=counted)
            hits, ends, now = db.execute(statement.returning(throttles.c.hits, throttles.c.ends_at, db_now())).one()
            if hits > limit.tries:
                raise _too_many(ends - now)


def check(limits: Sequence[Limit]) -> None:
    """Refuse if one of the limits is used up, without counting a try."""
    used_up = or_(*((throttles.c.key == limit.key) & (throttles.c.hits >= limit.tries) for limit in limits))
    with reading() as db:
        ends, now = db.execute(select(func.max(throttles.c.ends_at), db_now()).where(used_up)).one()
    if ends and ends > now:
        raise _too_many(ends - now)


def _too_many(left: timedelta) -> TooMany:
    wait = max(math.ceil(left.total_seconds()), 1)
    return TooMany(f"There have been too many tries. Try again in {wait} seconds.", retry_after=wait)


def prune_throttles() -> None:
    delete_in_batches(throttles, throttles.c.ends_at <= db_now())
