"""Storing how attempts ended: together when that works, and otherwise so that one row fails alone."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sqlalchemy.orm import Session

from taskflow.database import cause_of, transaction
from taskflow.database.errors import affects_every_row, is_contention
from taskflow.hosting.logs.background import BackgroundLog
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.cancelling import cancel_parts
from taskflow.ledger.claims import Claim, Ending, Outcome, Report
from taskflow.ledger.tables import DONE, FAILED, QUEUED
from taskflow.ledger.transitions import end_attempt, finish_all, mark_stopped, save_report, save_result

log = BackgroundLog("taskflow.runs")
_SILENT = Report()


def store(db: Session, ended: Sequence[Attempt]) -> list[str | None]:
    """Write the outcomes. Returns each run's new state, or None where the ledger had moved on."""
    plain = [(it.claim, it.timing, it.outcome.result) for it in ended if it.outcome and _is_plain(it, it.outcome)]
    finished = finish_all(db, plain) if plain else set()
    return [DONE if (each.id, each.claim.token) in finished else _store_one(db, each) for each in ended]


def store_alone(attempt: Attempt) -> str | None:
    """As `store`, in a transaction of its own. If that very outcome cannot be stored, the run fails."""
    try:
        with transaction() as db:
            return _store_one(db, attempt)
    except Exception as error:
        if attempt.stored and not _may_pass(error):
            return attempt.stored  # only its last words are lost
        return _fail(attempt.claim, _outcome(attempt), error)


def store_or_fail(claim: Claim, outcome: Outcome) -> str | None:
    """The same for an attempt of another process."""
    try:
        with transaction() as db:
            return end_attempt(db, claim, outcome)
    except Exception as error:
        return _fail(claim, outcome, error)


def log_ending(attempt: Attempt, state: str | None) -> None:
    """An exception's text stays out of the log, since it may quote the arguments."""
    claim, reason = attempt.claim, attempt.outcome and attempt.outcome.reason
    fields = {"run_id": claim.run_id, "job": claim.job, "attempt": claim.attempt}
    extra = fields | ({"request_id": claim.request_id} if claim.request_id else {})
    if state == DONE:
        log.info("Done in %.3f s.", (attempt.ended_at or 0) - attempt.began, extra=extra)
    elif state is None:
        log.warning("The attempt was cancelled or taken over, so its result was dropped.", extra=extra)
    else:
        level = {FAILED: logging.ERROR, QUEUED: logging.WARNING}.get(state, logging.INFO)
        words = "Queued again" if state == QUEUED else state.capitalize()
        log.log(level, "%s: %s", words, reason or "Its outcome could not be stored.", extra=extra)


def _is_plain(attempt: Attempt, outcome: Outcome) -> bool:
    hooked = any(DONE in hook["on"] for hook in attempt.claim.hooks or ())
    bare = outcome.ending is Ending.DONE and not outcome.cause and outcome.report == _SILENT
    return bare and not hooked and not attempt.stored


def _outcome(attempt: Attempt) -> Outcome:
    assert attempt.outcome is not None
    return replace(attempt.outcome, still_running=attempt.running)


def _store_one(db: Session, attempt: Attempt) -> str | None:
    """It may be repeated, and is once an interrupted job has stopped."""
    outcome = _outcome(attempt)
    if not attempt.stored and (state := end_attempt(db, attempt.claim, outcome, attempt.timing)):
        if state == FAILED and attempt.has_undos:  # which would wait for its parts
            cancel_parts(db, attempt.id, f"Run {attempt.id}, which it is a part of, has failed, and is being undone.")
        return state
    if attempt.report() != attempt.stored_report:
        save_report(db, attempt.claim, attempt.report())
    if attempt.stored == DONE and attempt.may_return:
        save_result(db, attempt.claim, outcome)
    if not attempt.stored and not outcome.still_running:
        mark_stopped(db, attempt.id, attempt.claim.token)
    return attempt.stored


def _may_pass(error: Exception) -> bool:
    return affects_every_row(error) or is_contention(error)


def _fail(claim: Claim, outcome: Outcome, error: Exception) -> str | None:
    for simpler, failure in _failures(claim, outcome, error):
        if _may_pass(error):
            break
        try:
            with transaction() as db:
                return end_attempt(db, simpler, failure)
        except Exception as next_error:
            error = next_error
    raise error


def _failures(claim: Claim, outcome: Outcome, error: Exception) -> Iterator[tuple[Claim, Outcome]]:
    """The run's failure, with its failure hook and then without, as that may be what is wrong."""
    reason = f"The attempt ended as {outcome.ending}, but that could not be stored"
    failure = Outcome(Ending.PERMANENT, reason, cause_of(error), still_running=outcome.still_running)
    yield claim, failure
    yield claim._replace(hooks=None), replace(failure, reason=f"{reason}, nor its hooks queued")
