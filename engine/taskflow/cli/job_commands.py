"""Listing the jobs, and starting one: queued with `enqueue`, or here and now as a command of its own."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

import click

from taskflow.base import options
from taskflow.base.errors import BadInput, Refused, RunFailed
from taskflow.base.masking import masked
from taskflow.cli.base import command, json_option, progress_bar, show, show_json, show_text
from taskflow.clock import parse_instant
from taskflow.database import reading
from taskflow.history import Run, get_run, secrets_of
from taskflow.hosting import settings
from taskflow.hosting.logs import configure_logging
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.definition import Job, find_job, known_jobs, public_jobs
from taskflow.jobs.flags import arguments_from, parameters_of, parse_flags
from taskflow.ledger.tables import CANCELLED, DONE, FAILED
from taskflow.operations.job_options import admission_options
from taskflow.operations.results import result_of
from taskflow.operations.run_values import strict_json
from taskflow.worker.inline import run_by_hand

WAIT_SECONDS = 300


def _seconds_or_time(text: str) -> float | datetime:
    try:
        return float(text)
    except ValueError:
        return parse_instant(text)


#: Each option of `using`: what its value is called, how it is read, and its help.
_OPTIONS: dict[str, tuple[str, Callable[[str], Any], str]] = {
    "queue": ("NAME", str, "In place of the job's own."),
    "priority": ("N", int, "From -100 to 100. Higher starts first."),
    "tries": ("N", int, "In place of the job's own."),
    "timeout": ("SECONDS", float, "In place of the job's own."),
    "delay": ("SECONDS", float, "Start no sooner than this."),
    "at": ("TIME", parse_instant, "Start no sooner than this. With no offset, it is UTC."),
    "expires": ("SECONDS|TIME", _seconds_or_time, "Skip it unless it starts this soon after it is due, or by then."),
    "unique": ("KEY", str, "If a live run of the job holds this key, print its id instead."),
    "debounce": ("KEY", str, "If a run with this key is waiting, give it these arguments and start its delay again."),
    "max_wait": ("SECONDS", float, "The longest that debouncing may put it off."),
    "tags": ("A,B", lambda text: text.split(","), "To find it by."),
}
_LEAVES_THE_REST = {"ignore_unknown_options": True, "help_option_names": ["--help"]}


def _with_options(function: Callable[..., Any]) -> Callable[..., Any]:
    for name, (metavar, _, help) in reversed(_OPTIONS.items()):
        function = click.option(_flag(name), metavar=metavar, help=help)(function)
    return function


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@command("jobs:list")
@click.option("--all", "internal_too", is_flag=True, help="Also the jobs that only code dispatches.")
@json_option
def jobs_list(internal_too: bool, as_json: bool) -> None:
    """List the jobs."""
    rows = [
        {
            **{name: getattr(job, name) for name in ("name", "tries", "backoff", "timeout", "summary")},
            "queue": job.queue_name,
            "priority": job.run_priority,
            **admission_options(job),
            "flags": " ".join(
                each.opts[0] if isinstance(each, click.Option) else each.opts[0].upper() for each in parameters_of(job)
            ),
        }
        for _, job in sorted((known_jobs() if internal_too else public_jobs()).items())
    ]
    show(rows, ["name", "queue", "tries", "flags", "summary"], as_json=as_json, empty="There are no jobs.")


@command("enqueue", context_settings=_LEAVES_THE_REST)
@click.argument("job")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@_with_options
@click.option("--wait", is_flag=True, help="Print its result as JSON in place of its id, or exit 1 if it has none.")
@click.option("--wait-timeout", metavar="SECONDS", type=float, help=f"How long to wait.  [default: {WAIT_SECONDS}]")
def enqueue(job: str, flags: tuple[str, ...], wait: bool, wait_timeout: float | None, **typed: str | None) -> None:
    """Queue a run of a job, and print its id or wait for its result."""
    found = find_job(job)
    arguments = parse_flags(found, flags)
    for name, value in {**typed, "wait": wait or None, "wait_timeout": wait_timeout}.items():
        if value is not None and name in found.signature.parameters and name not in arguments:
            raise BadInput(f"Both enqueue and {found.name} take {_flag(name)}. Give the job's own after a lone --.")
    chosen = {name: _read(name, text) for name, text in typed.items() if text is not None}
    patience = WAIT_SECONDS if wait_timeout is None else options.seconds("--wait-timeout", wait_timeout)
    run_id = found.using(**chosen).dispatch(**arguments)
    if wait or wait_timeout is not None:
        click.echo(f"Waiting for run {run_id}.", err=True)
        show_json(_result(run_id, patience))
    else:
        click.echo(run_id)


def _result(run_id: int, patience: float) -> Any:
    try:
        return strict_json(result_of(run_id, timeout=patience, typed=False))
    except RunFailed as error:
        with reading() as db:
            why = masked(str(error), secrets_of(db, run_id))
        raise Refused(f"Run {run_id} is {error.state}, with no result. {why}") from None
    except TimeoutError as error:
        raise Refused(f"{error} It is not cancelled: see `taskflow runs:show {run_id}`.") from None


def _read(name: str, text: str) -> Any:
    metavar, read, _ = _OPTIONS[name]
    try:
        return read(text.strip())
    except BadInput:
        raise
    except ValueError:
        raise BadInput(f"{_flag(name)} takes {'a whole number' if metavar == 'N' else 'seconds'}: {text!r}") from None


def run_command(job: Job[...]) -> click.Command:
    def run_now(**typed: Any) -> None:
        configure_logging()
        arguments = arguments_from(job, typed)
        with progress_bar(job.name) as update:

            def watch(attempt: Attempt) -> None:
                report = attempt.report()
                if report.progress is not None:
                    update(report.progress, report.progress_of)

            run_id = run_by_hand(job, arguments, watch)
        with reading() as db:
            run = get_run(db, run_id)
        _report(run)

    return click.Command(job.name, callback=run_now, params=parameters_of(job), help=job.summary)


def _report(run: Run) -> None:
    """Not its result: what the command prints is the job's own output, which scripts read."""
    if run.state in (FAILED, CANCELLED):
        raise Refused(f"Run {run.id} {'failed' if run.state == FAILED else 'was cancelled'}. {run.reason}")
    if run.state != DONE:
        show_text(f"Run {run.id} is {run.state}. {run.reason or ''}".strip())
    if not run.finished_at:
        sync = settings().queue_connection == "sync"
        who = "With the sync driver, whoever signals it" if sync else "A worker"
        click.echo(f"{who} carries it on. Follow it with `taskflow runs:show {run.id}`.")
