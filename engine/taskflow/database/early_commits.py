"""Refusing a commit inside a block whose writes must commit together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlalchemy import event
from sqlalchemy.orm import Session

from taskflow.base.errors import Permanent

#: Each is told of a refusal before it is raised, and may raise something else. A job's attempt is stopped from here.
on_early_commit: list[Callable[[Permanent], None]] = []
_REFUSED = "taskflow.refused_commits"


@contextmanager
def refusing_commits(db: Session) -> Iterator[None]:
    """A block that catches the refusal fails all the same, since its code takes its writes for committed or lost."""
    refused: list[BaseException] = []
    outer, db.info[_REFUSED] = db.info.get(_REFUSED), refused
    try:
        yield
    finally:
        db.info[_REFUSED] = outer
    if refused:
        raise refused[0]


@event.listens_for(Session, "before_commit", insert=True)  # ahead of the others, which may have effects
def _refuse(db: Session) -> None:
    if (refused := db.info.get(_REFUSED)) is None or db.in_nested_transaction():
        return
    refusal = Permanent(
        "commit() was called inside completing() or run.commit(), whose writes must commit together "
        "as it ends. None of them was kept. Remove that call, or use flush() if a new row needs its id."
    )
    try:
        for observer in on_early_commit:
            observer(refusal)
        raise refusal
    except BaseException as raised:
        refused.append(raised)
        raise
