"""Each job as a command."""

from typing import Any

import click

from taskflow.base.errors import Refused
from taskflow.cli.base import progress_bar, show_text
from taskflow.database import reading
from taskflow.history import Run, get_run
from taskflow.hosting import settings
from taskflow.hosting.logs import configure_logging
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.definition import Job
from taskflow.jobs.flags import arguments_from, parameters_of
from taskflow.ledger.tables import CANCELLED, DONE, FAILED
from taskflow.worker.inline import run_by_hand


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
        carrier = "With the sync driver, whoever signals it" if sync else "A worker"
        click.echo(f"{carrier} carries it on. Follow it with `taskflow runs:show {run.id}`.")
