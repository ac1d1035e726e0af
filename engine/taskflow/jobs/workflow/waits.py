"""Sleeping, and waiting for signals."""

import json
from collections.abc import Sequence
from datetime import datetime, timedelta
from numbers import Real
from typing import Any

from sqlalchemy import ColumnElement, literal, select

from taskflow.base import options
from taskflow.base.errors import BadInput
from taskflow.base.options import Duration
from taskflow.clock import iso
from taskflow.database.bounded import bounded_transaction
from taskflow.database.schema import Instant, db_now
from taskflow.hosting import settings
from taskflow.hosting.keys import seal, unseal
from taskflow.jobs.workflow.actions import Action
from taskflow.jobs.workflow.replay import Replay
from taskflow.jobs.workflow.step import Pending, Step
from taskflow.ledger.workflow_tables import signals

MAX_SIGNALS = 100


class Sleep(Action):
    def __init__(self, replay: Replay, step: Step, end: ColumnElement[datetime]) -> None:
        super().__init__(replay, step)
        self._end = end

    def go_on(self) -> Pending | None:
        with bounded_transaction() as db:
            wait = self.journal.look_up(db, self.step) or self.journal.record(db, self.step, until=self._end)
            if not (wait.overdue or settings().queue_connection == "sync"):
                return Pending(self.step, f"Sleeps in {self.step.name!r} until {iso(wait.until)}.", wait.until)
            self.ended_at = wait.until
            ended = max(wait.until, wait.started_at) if wait.overdue else db_now()
            self.journal.record(db, self.step, finished_at=ended, position=self.replay.place(self.step))
        return None


class SignalWait(Action):
    """For the signal that has the step's name."""

    def __init__(self, replay: Replay, step: Step, end: ColumnElement[datetime]) -> None:
        super().__init__(replay, step)
        self._end = end
        self.names = [step.name]

    def go_on(self) -> Pending | None:
        step, listed = self.step, None if self.names == [self.step.key] else self.names
        with bounded_transaction() as db:
            # A sender takes the same lock, so its signal is either read here or finds the wait over.
            wait = self.journal.look_up(db, step)
            if wait is None or wait.signals != listed:
                wait = self.journal.record(db, step, signals=listed, until=wait.until if wait else self._end)
            sent = select(signals).where(signals.c.run_id == wait.run_id, signals.c.name.in_(self.names))
            first = db.execute(sent.order_by(signals.c.sent_at, signals.c.name).limit(1)).first()
            if not (first or wait.overdue):
                reason = f"Waits for the signal {' or '.join(map(repr, self.names))} until {iso(wait.until)}."
                return Pending(step, reason, wait.until, tuple(self.names))
            self.ended_at = ended_at = first.sent_at if first else wait.until
            ending = {"finished_at": max(ended_at, wait.started_at), "position": self.replay.place(step)}
            self.journal.record(db, step, value=first and self.kept(first.name, first.value), **ending)
        return None

    def kept(self, name: str, sealed: str) -> str:
        return sealed

    def result(self) -> Any:
        assert self.step.recorded is not None
        return self.step.recorded.value and json.loads(unseal(self.step.recorded.value))


class AnySignalWait(SignalWait):
    """For the first of some signals that no earlier wait of this kind has given."""

    def __init__(self, replay: Replay, step: Step, end: ColumnElement[datetime], names: Sequence[str]) -> None:
        super().__init__(replay, step, end)
        self.names = [each for each in names if each not in replay.signals_taken]
        if not self.names:
            raise BadInput(f"{step.name!r} waits for signals that the run has all had, and each comes only once.")

    def kept(self, name: str, sealed: str) -> str:
        return seal(f"[{json.dumps(name)},{unseal(sealed)}]")

    def result(self) -> tuple[str, Any] | None:
        if (found := super().result()) is None:
            return None
        self.replay.signals_taken.add(found[0])
        return found[0], found[1]


def signal_names(given: Sequence[str]) -> list[str]:
    if not isinstance(given, list | tuple | set | frozenset) or not 1 <= len(given) <= MAX_SIGNALS:
        raise BadInput(f'wait_for_any takes a list of 1 to {MAX_SIGNALS} names, as in ["approved", "rejected"].')
    return list(dict.fromkeys(map(options.signal_name, sorted(given) if isinstance(given, set | frozenset) else given)))


def length_of(option: str, given: Duration) -> float:
    """One that is negative, as from `deadline - now`, is over at once."""
    number = given.total_seconds() if isinstance(given, timedelta) else given
    return options.seconds(option, 0 if isinstance(number, Real) and number < 0 else given)


def end_of(option: str, given: Duration | datetime) -> ColumnElement[datetime]:
    if isinstance(given, datetime):
        return literal(options.instant(option, given), Instant)
    return db_now(length_of(option, given))
