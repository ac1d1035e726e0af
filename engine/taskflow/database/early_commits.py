"""Refusing a commit inside a block whose writes must commit together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from sqlalchemy import event
from sqlalchemy.orm import Session

from taskflow.base.errors import Permanent

_GUARD = "taskflow.commit_guard"
_REFUSAL = (
    "commit() was called inside completing() or run.commit(), whose writes must commit together "
    "as it ends. None of them was kept. Remove that call, or use flush() if a new row needs its id."
)


@contextmanager
def refusing_commits(db: Session, stop: Callable[[Permanent], NoReturn]) -> Iterator[None]:
    """A block that catches what `stop` raises fails all the same: its code takes its writes for committed or lost."""
    refusals: list[Permanent] = []

    def refuse() -> NoReturn:
        refusals.append(Permanent(_REFUSAL))
        stop(refusals[-1])

    outer, db.info[_GUARD] = db.info.get(_GUARD), refuse
    try:
        yield
    finally:
        db.info[_GUARD] = outer
    if refusals:
        stop(refusals[0])


@event.listens_for(Session, "before_commit", insert=True)  # ahead of the others, which may have effects
def _ask_the_guard(db: Session) -> None:
    if (refuse := db.info.get(_GUARD)) and not db.in_nested_transaction():
        refuse()
