"""The one executor: whoever claimed a run, this calls its job and stores how that ended."""

import logging
import time
import traceback
from collections.abc import Callable, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any

from sqlalchemy.orm import Session

from shared.keys import Undecryptable, unseal
from shared.logs import log_context
from shared.queue.arguments import Signature
from shared.queue.attempt import Attempt
from shared.queue.errors import Interrupted, Permanent, Postpone, Skip
from shared.queue.ledger import Ending, Outcome, Report, end_attempt, finish_all, save_report
from shared.queue.output import captured
from shared.queue.tables import DONE, FAILED, QUEUED

log = logging.getLogger("taskflow.runs")
MAX_TRACEBACK = 32_000
_PACKAGE = str(Path(__file__).parent)

#: Called as part of each attempt, before its job. The schedule's conditions live here, and raise `Skip`.
before_job: list[Callable[[Attempt], None]] = []


def execute(attempt: Attempt, signature: Signature, function: Callable[..., Any]) -> None:
    """Settle the attempt's outcome. A failure is raised on, so that Dramatiq middleware sees it."""
    claim = attempt.claim

    def body() -> None:
        arguments = signature.load(unseal(claim.arguments))
        for step in before_job:
            step(attempt)
        function(**arguments)

    try:
        with log_context(run_id=claim.run_id, request_id=claim.request_id), captured(attempt.output):
            attempt.call(body)
    except BaseException as error:
        outcome = _outcome_of(error)
        if attempt.stored and outcome.traceback:
            attempt.output.write(f"The run had completed when this was raised:\n{outcome.traceback}")
        attempt.end(outcome)
        if outcome.traceback:
            raise
    else:
        attempt.end(Outcome(Ending.DONE))


def store(db: Session, ended: Sequence[Attempt]) -> list[str | None]:
    """Write the outcomes. Returns each run's new state, or None where the ledger had moved on."""
    plain = [each.claim for each in ended if _is_plain(each)]
    finished = finish_all(db, plain) if plain else set()
    return [DONE if (each.id, each.attempt) in finished else _store_one(db, each) for each in ended]


def log_ending(attempt: Attempt, state: str | None) -> None:
    """An exception's text stays out of the log, since it may quote the arguments."""
    claim, reason = attempt.claim, attempt.outcome and attempt.outcome.reason
    fields = {"run_id": claim.run_id, "job": claim.job, "attempt": claim.attempt}
    extra = {"fields": fields | ({"request_id": claim.request_id} if claim.request_id else {})}
    if state == DONE:
        log.info("Done in %.3f s.", time.monotonic() - attempt.began, extra=extra)
    elif state is None:
        log.warning("The attempt was cancelled or taken over, so its result was dropped.", extra=extra)
    else:
        level = {FAILED: logging.ERROR, QUEUED: logging.WARNING}.get(state, logging.INFO)
        words = "Queued again" if state == QUEUED else state.capitalize()
        log.log(level, "%s: %s", words, reason, extra=extra)


_PLAIN = Outcome(Ending.DONE, report=Report())


def _is_plain(attempt: Attempt) -> bool:
    hooked = any(DONE in hook["on"] for hook in attempt.claim.hooks or ())
    return attempt.outcome == _PLAIN and not hooked and not attempt.stored


def _store_one(db: Session, attempt: Attempt) -> str | None:
    assert attempt.outcome is not None
    state = None if attempt.stored else end_attempt(db, attempt.claim, attempt.outcome)
    if state is None and attempt.report() != attempt.stored_report:
        save_report(db, attempt.claim, attempt.report())
    return state or attempt.stored


def _outcome_of(error: BaseException) -> Outcome:
    match error:
        case Skip():
            return Outcome(Ending.SKIPPED, str(error) or "The job skipped itself.")
        case Postpone():
            return Outcome(Ending.HANDED_BACK, f"Postponed: {error}", delay=error.seconds)
        case Undecryptable():
            return Outcome(Ending.PERMANENT, str(error))
        case Interrupted():
            return Outcome(Ending.HANDED_BACK, "The attempt was interrupted.")
        case SystemExit(code=0 | None):
            return Outcome(Ending.DONE)
    report = traceback.TracebackException.from_exception(error)
    # The executor's own frames are the same in every traceback.
    report.stack[:] = dropwhile(lambda frame: frame.filename.startswith(_PACKAGE), report.stack)
    ending = Ending.PERMANENT if isinstance(error, Permanent) else Ending.FAILED
    return Outcome(ending, type(error).__name__, str(report), "".join(report.format())[-MAX_TRACEBACK:])
