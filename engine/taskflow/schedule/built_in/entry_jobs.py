"""The workers' side of the schedule: an entry's function or shell command, and what follows its runs."""

from functools import partial

from taskflow import clock
from taskflow.base.calling import call, delegating
from taskflow.base.errors import Permanent, Skip
from taskflow.base.redaction import redact
from taskflow.database import reading
from taskflow.history import Run, get_run, output_of
from taskflow.hosting import current_host
from taskflow.hosting.current import dashboard_link
from taskflow.hosting.mail import OutputMail
from taskflow.jobs.attempt import current_attempt
from taskflow.jobs.definition import job
from taskflow.ledger.tables import CANCELLED, DONE
from taskflow.schedule.builder import name_of
from taskflow.schedule.entry import AFTER_JOB, CALL_JOB, EMAIL_JOB, EXEC_JOB
from taskflow.schedule.output_files import settle_output
from taskflow.schedule.preparing import defined_entry, try_hook
from taskflow.schedule.registry import schedule
from taskflow.schedule.shell import run_shell


@job(CALL_JOB, tries=1, internal=True)
@delegating
def call_function(entry: str) -> None:
    function = defined_entry(entry).target.function
    if function is None:
        raise Permanent(f"The entry {redact(entry)!r} no longer calls a function.")
    call(function)


@job(EXEC_JOB, tries=1, internal=True)
def execute(entry: str) -> None:
    defined = defined_entry(entry)
    if (command := defined.target.shell) is None:
        raise Permanent(f"The entry {redact(entry)!r} no longer runs a shell command.")
    attempt = current_attempt()
    # Not left to whoever shows the output, since by then the entry may have another password.
    attempt.output.mask(defined.passwords)
    # Empty rather than unset, so that a run with no slot never inherits one.
    slot = clock.iso(attempt.claim.slot) if attempt.claim.slot else ""
    run_shell(command, {"TASKFLOW_SLOT": slot, "TASKFLOW_RUN_ID": str(attempt.id)})


@job(AFTER_JOB, internal=True)
@delegating
def after(entry: str) -> None:
    """See that the output files are written, then call the hooks in order. One that fails stops no other."""
    run, output = _followed_run()
    if run.started_at is None:
        raise Skip(f"Run {run.id} was cancelled before it started.")
    defined = defined_entry(entry)
    owes_files = defined.output_files and run.state != CANCELLED
    failures = [settle_output(defined, run, output, current_host().write_file)] if owes_files else []
    for hook, states, wants_output in defined.after:
        if run.state in states:
            failures.append(try_hook(f"The hook {name_of(hook)}", partial(hook, output) if wants_output else hook))
    if any(failures):
        raise Permanent(" ".join(filter(None, failures)))


@job(EMAIL_JOB, queue="mail", internal=True, tries=30, backoff=[2, 10, 30, 60, 300, 600])
@delegating
def email_output(entry: str, address: str) -> None:
    run, output = _followed_run()
    if run.state == DONE and not output.strip():
        raise Skip(f"Run {run.id} printed nothing.")
    defined = schedule.entries().get(entry)
    mask = partial(redact, passwords=defined.passwords if defined else ())
    if (send := current_host().send_mail) is None:
        raise Permanent("The app no longer gives TaskFlow a `send_mail`.")
    link = dashboard_link(f"/runs/{run.id}")
    name = redact(run.schedule or entry)
    call(send, address, OutputMail(name, run.id, run.state, mask(run.reason or ""), mask(output), link))


def _followed_run() -> tuple[Run, str]:
    with reading() as db:
        run = get_run(db, current_attempt().claim.hook_of or 0)
        return run, output_of(db, run.id)
