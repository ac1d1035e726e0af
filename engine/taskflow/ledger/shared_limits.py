"""What operators and jobs have done to the shared limits: other terms, a pause, or a postponement."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, bindparam, delete, exists, literal, or_, select
from sqlalchemy.orm import Session

from taskflow.database import upsert
from taskflow.database.schema import among, db_now, later
from taskflow.ledger.limit_tables import keys, limits, shared_name
from taskflow.ledger.run_keys import is_under
from taskflow.ledger.tables import runs


class Standing(NamedTuple):
    jobs: list[str] | None = None
    paused_at: datetime | None = None
    concurrency: int | None = None
    rate: str | None = None


_STANDINGS = select(limits.c.name, *limits.c[Standing._fields]).where(among(limits.c.name, "names"))
_POSTPONED = select(keys.c.key, keys.c.postponed_until).where(
    keys.c.name == bindparam("limit"), keys.c.postponed_until > db_now()
)
_POSTPONED_AMONG = _POSTPONED.where(among(keys.c.key, "keys"))


def standings(db: Session, names: Collection[str]) -> dict[str, Standing]:
    rows = db.connection().execute(_STANDINGS, {"names": list(names)}).all() if names else []
    return dict.fromkeys(names, Standing()) | {name: Standing(*rest) for name, *rest in rows}


def change(db: Session, name: str, **columns: Any) -> None:
    db.execute(upsert(limits).values(name=name, **columns).on_conflict_do_update(index_elements=["name"], set_=columns))


def postponed(db: Session, name: str, of_keys: Collection[str] | None = None) -> dict[str, datetime]:
    """Until when, among these keys or all. The empty key stands for the whole limit."""
    given = {"limit": shared_name(name), "keys": list(of_keys or ())}
    return dict(db.connection().execute(_POSTPONED if of_keys is None else _POSTPONED_AMONG, given).all())


def stopped_for(seconds: float, names: Collection[str]) -> ColumnElement[bool]:
    """True of a run under one of these limits that is paused, or postponed for longer than this."""
    paused = exists().where(
        limits.c.name.in_(names), limits.c.paused_at.is_not(None), is_under(runs.c["keys"], limits.c.name)
    )
    put_off = (
        exists().where(
            keys.c.name == shared_name(name),
            keys.c.postponed_until > db_now(seconds),
            is_under(runs.c["keys"], literal(name), keys.c.key),
        )
        for name in names
    )
    return or_(paused, *put_off)


def postpone(db: Session, seconds: Mapping[tuple[str, str], float]) -> None:
    """For each limit and key. A longer postponement stands."""
    for (name, key), length in sorted(seconds.items()):
        new = upsert(keys).values(name=shared_name(name), key=key, postponed_until=db_now(length))
        longer = later(new.excluded.postponed_until, keys.c.postponed_until)
        db.execute(new.on_conflict_do_update(index_elements=["name", "key"], set_={"postponed_until": longer}))


def end_postponements(db: Session, name: str) -> None:
    these = (keys.c.name == shared_name(name)) & keys.c.postponed_until.is_not(None)
    db.execute(keys.update().where(these).values(postponed_until=db_now(-1)))


def prune_postponements(db: Session) -> None:
    db.execute(delete(keys).where(keys.c.starts == 0, keys.c.postponed_until <= db_now()))
