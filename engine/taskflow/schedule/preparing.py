"""What a run's entry does in each of its attempts, before the job: its conditions, its hooks and its output files."""

import traceback
from collections.abc import Callable

from sqlalchemy import select

from taskflow import clock
from taskflow.base.calling import call
from taskflow.base.errors import Permanent, Postpone, Skip
from taskflow.base.redaction import redact
from taskflow.database import reading, transaction
from taskflow.history import get_run
from taskflow.hosting import current_host, under_test
from taskflow.jobs.attempt import Attempt, current_attempt
from taskflow.ledger.claims import Ending, Outcome
from taskflow.ledger.tables import Cause, runs
from taskflow.ledger.transitions import mark_under_way
from taskflow.schedule.builder import name_of
from taskflow.schedule.decisions import EXCLUDED
from taskflow.schedule.entry import EXEC_JOB, Entry
from taskflow.schedule.output_files import copying_output
from taskflow.schedule.registry import schedule
from taskflow.schedule.skips import absorb_previous

#: How long a run waits for a worker that has its entry's code, as a deploy goes round.
DEPLOY_SECONDS = 3600


def prepare_for_entry(attempt: Attempt) -> None:
    claim = attempt.claim
    # First, so that no hook of the entry's is called, and none of its files opened.
    if claim.job == EXEC_JOB and under_test.plugin and under_test.plugin.forbids_a_shell(claim.schedule):
        raise Skip("A test executes no shell command unless it has called ledger.allow_shell().")
    if claim.schedule and (entry := schedule.entries().get(claim.schedule)) and entry.output_files:
        attempt.output.copy_to(copying_output(entry, attempt, current_host().write_file))
    if claim.needs_entry:
        _before(attempt, defined_entry(str(claim.schedule)))


def defined_entry(name: str) -> Entry:
    if entry := schedule.entries().get(name):
        return entry
    name = redact(name)
    with reading() as db:
        age = clock.now() - get_run(db, current_attempt().id).created_at
    if age.total_seconds() > DEPLOY_SECONDS:
        raise Permanent(f"No worker that took this run in an hour defines the entry {name!r}.")
    raise Postpone(f"this worker does not define the entry {name!r}.", seconds=min(current_attempt().attempt, 30))


def try_hook(name: str, step: Callable[[], object]) -> str | None:
    """Returns what went wrong, and puts the traceback in the run's output."""
    try:
        call(step)
    except (Exception, SystemExit) as error:
        print(f"{name} failed:\n{traceback.format_exc()}", end="")
        return f"{name} raised {type(error).__name__}: {error}"
    return None


def _before(attempt: Attempt, entry: Entry) -> None:
    # A triggered run has no slot: someone asked for it, whatever its conditions say.
    if attempt.claim.slot and (reason := _excluded(entry, attempt) or _unmet_condition(entry)):
        with transaction() as db:
            attempt.end_in(db, Outcome(Ending.SKIPPED, reason, cause=Cause.MISSED if reason is EXCLUDED else None))
            if attempt.attempt == 1:
                absorb_previous(db, entry, attempt.id, attempt.claim.slot, reason)
        raise Skip(reason)
    for function in entry.before:
        try_hook(f"The before hook {name_of(function)}", function)
    # From here on the slot has run. A retry that asked again could turn its failure into a skip.
    with transaction() as db:
        mark_under_way(db, attempt.claim)


def _excluded(entry: Entry, attempt: Attempt) -> str | None:
    """A catch-up that was queued in time may have waited since: for a worker, or for its turn."""
    if not entry.timing.excludes(clock.now()):
        return None
    with reading() as db:
        return EXCLUDED if db.scalar(select(runs.c.caught_up).where(runs.c.id == attempt.id)) else None


def _unmet_condition(entry: Entry) -> str | None:
    for condition, wanted in entry.conditions:
        try:
            answer = bool(call(condition))
        except Exception as error:
            raise Permanent(f"The condition {name_of(condition)} raised {type(error).__name__}: {error}") from error
        if answer != wanted:
            return f"The condition {'when' if wanted else 'skip'}({name_of(condition)}) was {str(answer).lower()}."
    return None
