"""Around a commit: actions that wait for it, warnings of one that never came, and refusing one that is too early."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

from sqlalchemy import Connection, Engine, event
from sqlalchemy.orm import Session, SessionTransaction

from taskflow.base.errors import Permanent
from taskflow.database.listening import listen_once
from taskflow.hosting.transactions import Transactions

log = logging.getLogger(__name__)
_WAITING = "taskflow.awaiting_commit"
_COMMITTED = "taskflow.committed"
_ROLLED_BACK = "taskflow.rolled_back"
_GUARD = "taskflow.commit_guard"
_REFUSAL = (
    "commit() was called inside completing() or run.commit(), whose writes must commit together "
    "as it ends. None of them was kept. Remove that call, or use flush() if a new row needs its id."
)


class OwnSession(Session):
    """Has the listeners from the start. Anyone else's session gets them when it is first given an action."""


class BorrowedSession(OwnSession):
    """On a connection that the host has lent. The host knows of savepoints and commits that the session does not."""

    def __init__(self, bind: Engine | Connection, transactions: Transactions) -> None:
        super().__init__(bind, expire_on_commit=False)
        self.transactions = transactions


@dataclass
class _Waiting:
    """For the end of one transaction or savepoint."""

    actions: list[Callable[[], None]] = field(default_factory=list)
    at_stake: list[str] = field(default_factory=list)


def after_commit(db: Session, action: Callable[[], None]) -> None:
    """Call `action` once this transaction has committed, and never if it or the present savepoint rolls back."""
    if isinstance(db, BorrowedSession):
        db.transactions.on_commit(action)
    else:
        _waiting(db).actions.append(action)


def log_if_dropped(db: Session, what: str) -> None:
    """`what` begins a sentence."""
    listen_once(db, "after_rollback", _note_rollback)
    _waiting(db).at_stake.append(what)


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


def _waiting(db: Session) -> _Waiting:
    listen_once(db, "after_commit", _note_commit)
    listen_once(db, "after_transaction_end", _on_end)
    waiting: _Waiting = db.info.setdefault(_WAITING, {}).setdefault(db.get_nested_transaction(), _Waiting())
    return waiting


def _note_commit(db: Session) -> None:
    db.info[_COMMITTED] = db.get_nested_transaction() or db.get_transaction()


def _note_rollback(db: Session) -> None:
    db.info[_ROLLED_BACK] = db.get_nested_transaction() or db.get_transaction()


def _on_end(db: Session, ended: SessionTransaction) -> None:
    if ended.parent and not ended.nested:
        return  # the one that a flush makes
    committed, rolled_back = (db.info.pop(name, None) is ended for name in (_COMMITTED, _ROLLED_BACK))
    if (waiting := db.info.get(_WAITING, {}).pop(ended if ended.nested else None, None)) is None:
        return
    if not committed:
        _log_dropped(waiting.at_stake, rolled_back)
    elif ended.nested:
        outer = _waiting(db)
        outer.actions += waiting.actions
        outer.at_stake += waiting.at_stake
    else:
        for action in waiting.actions:
            action()


def _log_dropped(dropped: list[str], rolled_back: bool) -> None:
    for what, count in Counter(dropped).items():
        times = f" {count:,} times" if count > 1 else ""
        if rolled_back:
            log.info("%s was dropped%s, because the app's session was rolled back.", what, times)
        else:
            advice = "Commit it, or give at_once=True."
            log.warning("%s was dropped%s, because the app's session was never committed. %s", what, times, advice)


event.listen(OwnSession, "after_commit", _note_commit)
event.listen(OwnSession, "after_transaction_end", _on_end)
