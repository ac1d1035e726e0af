"""The workers' side of the schedule: an entry's conditions, its function or shell command, and its hooks."""

import traceback
from collections.abc import Callable, Iterator
from functools import partial

from sqlalchemy import select

from taskflow import clock
from taskflow.base.calling import call
from taskflow.base.errors import Permanent, Postpone, Skip
from taskflow.base.redaction import redact
from taskflow.database import reading, transaction
from taskflow.history import Run, get_run, output_of
from taskflow.hosting import current_host
from taskflow.hosting.current import dashboard_link
from taskflow.hosting.mail import OutputMail
from taskflow.jobs.attempt import Attempt, current_attempt
from taskflow.jobs.definition import job
from taskflow.jobs.executor import before_job
from taskflow.ledger.claims import Ending, Outcome
from taskflow.ledger.tables import CANCELLED, DONE, Cause, runs
from taskflow.ledger.transitions import mark_under_way
from taskflow.schedule.builder import name_of
from taskflow.schedule.decisions import EXCLUDED
from taskflow.schedule.entry import AFTER_JOB, CALL_JOB, EMAIL_JOB, EXEC_JOB, Entry
from taskflow.schedule.output_files import copying_output, settle_output
from taskflow.schedule.registry import schedule
from taskflow.schedule.shell import run_shell
from taskflow.schedule.skips import absorb_previous

#: How long a run waits for a worker that has its entry's code, as a deploy goes round.
DEPLOY_SECONDS = 3600


@job(CALL_JOB, tries=1, internal=True)
def call_function(entry: str) -> None:
    function = _defined(entry).target.function
    if function is None:
        raise Permanent(f"The entry {redact(entry)!r} no longer calls a function.")
    call(function)


@job(EXEC_JOB, tries=1, internal=True)
def execute(entry: str) -> None:
    defined = _defined(entry)
    if (command := defined.target.shell) is None:
        raise Permanent(f"The entry {redact(entry)!r} no longer runs a shell command.")
    attempt = current_attempt()
    # Not left to whoever shows the output, since by then the entry may have another password.
    attempt.output.passwords = defined.passwords
    # Empty rather than unset, so that a run with no slot never inherits one.
    slot = clock.iso(attempt.claim.slot) if attempt.claim.slot else ""
    run_shell(command, {"TASKFLOW_SLOT": slot, "TASKFLOW_RUN_ID": str(attempt.id)})


@job(AFTER_JOB, internal=True)
def after(entry: str) -> None:
    """See that the output files are written, then call the hooks in order. One that fails stops no other."""
    run, output = _followed_run()
    if run.started_at is None:
        raise Skip(f"Run {run.id} was cancelled before it started.")
    defined = _defined(entry)
    owes_files = defined.output_files and run.state != CANCELLED
    failures = [settle_output(defined, run, output, current_host().write_file)] if owes_files else []
    failures += [_try(name, step) for name, step in _after_steps(defined, run, output)]
    if any(failures):
        raise Permanent(" ".join(filter(None, failures)))


@job(EMAIL_JOB, queue="mail", internal=True, tries=30, backoff=[2, 10, 30, 60, 300, 600])
def email_output(entry: str, address: str) -> None:
    run, output = _followed_run()
    if run.state == DONE and not output.strip():
        raise Skip(f"Run {run.id} printed nothing.")
    defined = schedule.find(entry)
    mask = partial(redact, passwords=defined.passwords if defined else ())
    if (send := current_host().send_mail) is None:
        raise Permanent("The app no longer gives TaskFlow a `send_mail`.")
    link = dashboard_link(f"/runs/{run.id}")
    name = redact(run.schedule or entry)
    call(send, address, OutputMail(name, run.id, run.state, mask(run.reason or ""), mask(output), link))


def _copy_output(attempt: Attempt) -> None:
    entry = schedule.find(attempt.claim.schedule) if attempt.claim.schedule else None
    if entry and entry.output_files:
        attempt.output.copy_to(copying_output(entry, attempt, current_host().write_file))


def _before(attempt: Attempt) -> None:
    if not attempt.claim.needs_entry:
        return
    entry = _defined(str(attempt.claim.schedule))
    # A triggered run has no slot: someone asked for it, whatever its conditions say.
    if attempt.claim.slot and (reason := _excluded(entry, attempt) or _unmet_condition(entry)):
        with transaction() as db:
            attempt.end_in(db, Outcome(Ending.SKIPPED, reason, cause=Cause.MISSED if reason is EXCLUDED else None))
            if attempt.attempt == 1:
                absorb_previous(db, entry, attempt.id, attempt.claim.slot, reason)
        raise Skip(reason)
    for function in entry.before:
        _try(f"The before hook {name_of(function)}", function)
    # From here on the slot has run. A retry that asked again could turn its failure into a skip.
    with transaction() as db:
        mark_under_way(db, attempt.claim)


before_job.extend([_copy_output, _before])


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


def _after_steps(entry: Entry, run: Run, output: str) -> Iterator[tuple[str, Callable[[], object]]]:
    for function, states, wants_output in entry.after:
        if run.state in states:
            yield f"The hook {name_of(function)}", partial(function, output) if wants_output else function


def _try(name: str, step: Callable[[], object]) -> str | None:
    """Returns what went wrong, and puts the traceback in the run's output."""
    try:
        call(step)
    except (Exception, SystemExit) as error:
        print(f"{name} failed:\n{traceback.format_exc()}", end="")
        return f"{name} raised {type(error).__name__}: {error}"
    return None


def _followed_run() -> tuple[Run, str]:
    with reading() as db:
        run = get_run(db, current_attempt().claim.hook_of or 0)
        return run, output_of(db, run.id)


def _defined(name: str) -> Entry:
    if entry := schedule.find(name):
        return entry
    name = redact(name)
    with reading() as db:
        age = clock.now() - get_run(db, current_attempt().id).created_at
    if age.total_seconds() > DEPLOY_SECONDS:
        raise Permanent(f"No worker that took this run in an hour defines the entry {name!r}.")
    raise Postpone(f"this worker does not define the entry {name!r}.", seconds=min(current_attempt().attempt, 30))
