"""A worker's Complete stage: storing how attempts ended, together when that works, and else so that one fails alone."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from sqlalchemy import select
from sqlalchemy.orm import Session

from taskflow.admission.starting import take_back_starts
from taskflow.database import cause_of, transaction
from taskflow.database.errors import affects_every_row, is_contention
from taskflow.database.service_loop import FailureLog
from taskflow.hosting.logs.background import BackgroundLog
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.cancelling import cancel_parts
from taskflow.ledger.ancestry import parts_of
from taskflow.ledger.batches import outcomes_of
from taskflow.ledger.claiming import unclaim
from taskflow.ledger.claims import SILENT, Claim, Ending, Outcome
from taskflow.ledger.outcomes import Ended, end_attempt, end_attempts, finish_all, save_reports, save_results
from taskflow.ledger.tables import DONE, FAILED, LIVE, QUEUED, runs
from taskflow.ledger.transitions import mark_stopped

log = BackgroundLog("taskflow.runs")
_T = TypeVar("_T")
#: The most outcomes in one transaction, which all claiming waits for.
BATCH = 1000
RETRY_SECONDS = 1
#: However many rows are locked, a round spends about this long on them.
ROUND_SECONDS = 0.2


class Completer:
    """Keeps attempts until the ledger has their outcome. Any thread may use it: storing one twice changes nothing."""

    def __init__(self, on_stored: Callable[[Attempt], None], clock: Callable[[], float]) -> None:
        self._on_stored, self._clock = on_stored, clock
        self._together: dict[Attempt, None] = {}
        #: Those that a shared transaction failed for, each with the time of its next try alone.
        self._apart: dict[Attempt, float] = {}
        #: Groups of those, to try first.
        self._halves: deque[Sequence[Attempt]] = deque()
        self._failures: dict[Attempt, FailureLog] = {}
        #: Stored while their job ran on. The ledger must also be told when it has stopped.
        self._interrupted: set[Attempt] = set()

    def __bool__(self) -> bool:
        return bool(self._together or self._apart or self._stopped())

    def attempts(self) -> set[Attempt]:
        return {*self._together.copy(), *self._apart.copy(), *self._interrupted.copy()}

    def add(self, attempt: Attempt) -> None:
        self._together[attempt] = None

    def batch(self) -> list[Attempt]:
        """Those to store in the next shared transaction. If there are too many, finished work comes first."""
        self._together.update(dict.fromkeys(each for each in self._stopped() if each not in self._apart))
        ended = list(self._together.copy())
        return ended if len(ended) <= BATCH else sorted(ended, key=self._urgency)[:BATCH]

    def left_out_of(self, batch: Sequence[Attempt]) -> set[Attempt]:
        """Those whose outcome must wait for a later one."""
        return self._together.copy().keys() - batch - self._interrupted if len(batch) == BATCH else set()

    def stored(self, attempt: Attempt, state: str | None) -> None:
        if attempt in self._interrupted:
            self._interrupted.discard(attempt)
        else:
            log_ending(attempt, state)
            if attempt.interrupted:
                self._interrupted.add(attempt)
        for waiting in (self._together, self._apart, self._failures):
            waiting.pop(attempt, None)
        self._on_stored(attempt)

    def set_apart(self, attempts: Sequence[Attempt]) -> None:
        for attempt in attempts:
            self._apart.setdefault(attempt, 0)
            self._together.pop(attempt, None)
        self._halves += [half for half in halves(attempts) if len(half) > 1]

    def store_those_apart(self) -> None:
        began = self._clock()
        while self._halves and self._clock() - began <= ROUND_SECONDS:
            self._store_half(self._halves.popleft())
        for attempt, due in sorted(self._apart.copy().items(), key=lambda item: item[1]):
            if due > began or self._clock() - began > ROUND_SECONDS:
                return
            try:
                self.stored(attempt, store_alone(attempt))
            except Exception as error:
                if affects_every_row(error):
                    raise
                self._apart[attempt] = self._clock() + RETRY_SECONDS
                self._failures.setdefault(attempt, FailureLog(f"store how run {attempt.id} ended")).failed(error)

    def troubles(self, patience: float) -> list[str]:
        return [trouble for each in self._failures.copy().values() if (trouble := each.lasting(patience))]

    def _store_half(self, half: Sequence[Attempt]) -> None:
        half = [each for each in half if each in self._apart]
        try:
            with transaction() as db:
                states = store(db, half)
        except Exception as error:
            if affects_every_row(error):
                self._halves.append(half)
                raise
            self.set_apart(half)
        else:
            for attempt, state in zip(half, states, strict=True):
                self.stored(attempt, state)

    def _urgency(self, attempt: Attempt) -> tuple[bool, bool]:
        return attempt in self._interrupted, not attempt.outcome or attempt.outcome.ending is not Ending.DONE

    def _stopped(self) -> list[Attempt]:
        return [each for each in self._interrupted.copy() if not each.running]


def halves(batch: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T]]:
    """Halving finds the one bad row of a batch in a few transactions."""
    return batch[: len(batch) // 2], batch[len(batch) // 2 :]


def store(db: Session, ended: Sequence[Attempt]) -> list[str | None]:
    """Write the outcomes. Returns each run's new state, or None where the ledger had moved on.

    It may be repeated, and is once an interrupted job has stopped.
    """
    plain = [(it.claim.batch, it.timing, it.outcome.result) for it in ended if it.outcome and _is_plain(it, it.outcome)]
    finished = finish_all(db, plain) if plain else set()
    if len(plain) == len(ended) and len(finished) == sum([len(batch) for batch, _, _ in plain]):
        return [DONE] * len(ended)
    others = [each for each in ended if any((it.run_id, it.token) not in finished for it in each.claim.batch)]
    endings = [(each, Ended(*it, each.timing)) for each in others for it in outcomes_of(each.claim, _outcome(each))]
    endings = [(each, it) for each, it in endings if _fence(it) not in finished]
    states = dict.fromkeys(finished, DONE) | _end(db, [(each, it) for each, it in endings if not each.stored])
    _add_last_words(db, [(each, it) for each, it in endings if not states.get(_fence(it))])
    return [states.get((each.id, each.claim.token)) or each.stored for each in ended]


def store_alone(attempt: Attempt) -> str | None:
    """As `store`, in a transaction of its own. If that very outcome cannot be stored, the run fails."""
    try:
        with transaction() as db:
            return store(db, [attempt])[0]
    except Exception as error:
        if attempt.stored and not _may_pass(error):
            return attempt.stored  # only its last words are lost
        if attempt.claim.members and not _may_pass(error):
            return [store_or_fail(*each) for each in outcomes_of(attempt.claim, _outcome(attempt))][0]  # noqa: RUF015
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
    extra: dict[str, object] = {"run_id": claim.run_id, "job": claim.job, "attempt": claim.attempt}
    if claim.request_id:
        extra["request_id"] = claim.request_id
    if claim.members and attempt.outcome:
        counts = Counter([outcome.ending for _, outcome in outcomes_of(claim, attempt.outcome)])
        told = ", ".join(f"{count:,} {ending}" for ending, count in counts.items())
        level = logging.INFO if counts.keys() == {Ending.DONE} else logging.WARNING
        log.log(
            level,
            "A batch has ended after %.3f s: %s. %s",
            (attempt.ended_at or 0) - attempt.began,
            told,
            reason or "",
            extra=extra,
        )
    elif state == DONE:
        log.log(logging.INFO, "Done in %.3f s.", (attempt.ended_at or 0) - attempt.began, extra=extra)
    elif state is None:
        log.warning("The attempt was cancelled or taken over, so its result was dropped.", extra=extra)
    else:
        level = {FAILED: logging.ERROR, QUEUED: logging.WARNING}.get(state, logging.INFO)
        words = "Queued again" if state == QUEUED else state.capitalize()
        log.log(level, "%s: %s", words, reason or "Its outcome could not be stored.", extra=extra)


def _is_plain(attempt: Attempt, outcome: Outcome) -> bool:
    if attempt.stored or outcome.of_each or not _is_bare(attempt.claim, outcome):
        return False
    return not (members := attempt.claim.members) or all(_is_bare(each, outcome) for each in members if each.hooks)


def _is_bare(claim: Claim, outcome: Outcome) -> bool:
    hooked = claim.hooks and any(DONE in hook["on"] for hook in claim.hooks)
    return outcome.ending is Ending.DONE and not (outcome.cause or hooked) and outcome.report in (SILENT, None)


def _outcome(attempt: Attempt) -> Outcome:
    assert attempt.outcome is not None
    return replace(attempt.outcome, still_running=attempt.running)


def _end(db: Session, endings: list[tuple[Attempt, Ended]]) -> dict[tuple[int, int], str | None]:
    """By each run's id and token."""
    quiet = [it for each, it in endings if each.claim.members and _is_bare(it.claim, it.outcome)]
    states: dict[tuple[int, int], str | None] = {}
    if results := [([it.claim], it.timing, it.outcome.result) for it in quiet if it.timing]:
        states |= dict.fromkeys(finish_all(db, results), DONE)
    unstarted = [it for _, it in endings if it.outcome.unstarted]
    if traceless := [it.claim for it in unstarted if not (it.outcome.still_running or it.outcome.delay)]:
        states |= dict.fromkeys(unclaim(db, traceless), QUEUED)
    rest = [it for _, it in endings if _fence(it) not in states]
    states |= zip(map(_fence, rest), end_attempts(db, rest), strict=True)
    take_back_starts(db, [it.claim for it in unstarted if states[_fence(it)]])
    if undone := [each.id for each, it in endings if states[_fence(it)] == FAILED and each.has_undos]:
        # Their undos would wait for their parts.
        for run_id in sorted(set(db.scalars(select(runs.c.parent_id).where(parts_of(db, undone), LIVE)))):
            cancel_parts(db, run_id, f"Run {run_id}, which it is a part of, has failed, and is being undone.")
    return states


def _add_last_words(db: Session, over: list[tuple[Attempt, Ended]]) -> None:
    """To runs that the ledger shows as over, by their own `completing()` or from outside."""
    firsts = (each for each, it in over if it.claim.run_id == each.id)
    save_reports(db, [(each.claim, report) for each in firsts if (report := each.report()) != each.stored_report])
    # Even without `stored`, which a child may have died before it could tell of.
    save_results(db, [(it.claim, it.outcome) for each, it in over if each.may_return])
    mark_stopped(db, [_fence(it) for each, it in over if not each.stored and not it.outcome.still_running])


def _fence(ended: Ended) -> tuple[int, int]:
    return ended.claim.run_id, ended.claim.token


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
