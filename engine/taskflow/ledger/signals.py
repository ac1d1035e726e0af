"""Sending a signal to a workflow."""

import json
import logging
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import insert, select
from sqlalchemy.orm import Session

from taskflow.base import options
from taskflow.base.errors import BadInput, NotFound
from taskflow.base.nesting import nesting_problem
from taskflow.database.awaiting import awaited
from taskflow.database.belonging import transaction_for
from taskflow.database.joining import AnyAsyncSession, AnySession, session_of
from taskflow.database.schema import MAX_ID, db_now
from taskflow.hosting.keys import seal
from taskflow.ledger.announcing import announce
from taskflow.ledger.tables import LIVE_STATES, runs
from taskflow.ledger.waking import wake_locked
from taskflow.ledger.workflow_tables import OPEN, SIGNAL_WAITS, Kind, signals, steps

log = logging.getLogger(__name__)
MAX_BYTES = 1_000_000
TOO_MANY_DIGITS = "A signal's value has a number with too many digits to be read back. Send it as text."
_ONLY_JSON = "A signal's value must be plain JSON, since it would arrive as that"


class Receipt(NamedTuple):
    #: Whether it was kept. A second one is not, nor one whose wait or run is over.
    counted: bool
    #: The signals that the run was waiting for as it came.
    waits_for: list[str]

    def remark(self, name: str) -> str | None:
        """For a signal that may be misspelt."""
        if not self.counted or not self.waits_for or name in self.waits_for:
            return None
        return f"The run waits for {' or '.join(map(repr, self.waits_for))}, so {name!r} is kept for later."


def send_signal(
    run_id: int, name: str, value: Any = True, *, db: AnySession | None = None, at_once: bool = False
) -> bool:
    """Give the run's `wait_for(name)` this value, now or when it gets there.

    Returns whether it counts, which a second one or a late one does not. It joins a transaction as a dispatch does.
    """
    receipt = deliver_signal(run_id, name, value, db=db, at_once=at_once)
    if remark := receipt.remark(options.signal_name(name)):
        log.warning("%s", remark, extra={"run_id": run_id})
    return receipt.counted


async def asend_signal(
    run_id: int,
    name: str,
    value: Any = True,
    *,
    db: "AnySession | AnyAsyncSession | None" = None,
    at_once: bool = False,
) -> bool:
    """`send_signal` for async code. It also joins an `AsyncSession`."""
    session = None if db is None else session_of(db)
    return await awaited(
        partial(send_signal, run_id, name, value, db=session, at_once=at_once), session, at_once=at_once
    )


def deliver_signal(
    run_id: int, name: str, value: Any, *, db: AnySession | None = None, at_once: bool = False
) -> Receipt:
    name, stored = options.signal_name(name), _stored(value)
    with transaction_for(f"The signal {name!r} to run {run_id}", db, at_once=at_once) as found:
        return _send(found, run_id, name, stored)


def open_waits(db: Session, run_id: int) -> list[str]:
    """The names of the signals that would end one of its waits now."""
    return _Waits(db, run_id).open


class _Waits:
    def __init__(self, db: Session, run_id: int) -> None:
        self.sent = set(db.scalars(select(signals.c.name).filter_by(run_id=run_id)))
        in_time = OPEN & (steps.c.until > db_now())
        waits = select(steps.c.name, steps.c.kind, steps.c.signals, in_time).where(steps.c.run_id == run_id)
        waits = waits.where(steps.c.kind.in_(SIGNAL_WAITS))
        self.open: list[str] = []
        self.over: set[str] = set()
        for own_name, kind, listed, is_open in db.execute(waits.order_by(steps.c.id)):
            names = listed or [own_name]
            if is_open and self.sent.isdisjoint(names):
                self.open += [each for each in names if each not in self.open]
            elif kind == Kind.SIGNAL:  # another wait for several may yet name the same ones
                self.over.update(names)


def _send(db: Session, run_id: int, name: str, stored: str) -> Receipt:
    state = 0 < run_id <= MAX_ID and db.scalar(select(runs.c.state).where(runs.c.id == run_id).with_for_update())
    if not state:
        raise NotFound(f"There is no run {run_id}. It may have been pruned or forgotten.")
    if state not in LIVE_STATES:
        return Receipt(False, [])
    waits = _Waits(db, run_id)
    if name in waits.sent or (name in waits.over and name not in waits.open):
        return Receipt(False, waits.open)
    db.execute(insert(signals).values(run_id=run_id, name=name, value=stored, sent_at=db_now()))
    if waits.open:  # whatever its name, which the code may have changed since
        announce(db, wake_locked(db, [run_id]))
    return Receipt(True, waits.open)


def _stored(value: Any) -> str:
    if value is None:
        raise BadInput(
            "A signal's value cannot be null or None, which is what a wait gives when no signal came. "
            "Send false to say no, or leave the value out to send true."
        )
    if too_much := nesting_problem([value]):
        raise BadInput(f"A signal's value {too_much}.")
    try:
        written = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        size, has_text_keys = len(written.encode()), _has_text_keys(value)
    except (TypeError, ValueError) as error:
        problem = error if isinstance(error, TypeError) else type(error).__name__
        raise BadInput(TOO_MANY_DIGITS if "digits" in str(error) else f"{_ONLY_JSON} ({problem}).") from None
    if size > MAX_BYTES:
        raise BadInput(f"A signal's value may take {MAX_BYTES:,} bytes. Pass an id instead.")
    if not has_text_keys:
        raise BadInput(f"{_ONLY_JSON}, whose keys are text.")
    return seal(written)


def _has_text_keys(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _has_text_keys(each) for key, each in value.items())
    return not isinstance(value, list | tuple) or all(map(_has_text_keys, value))
