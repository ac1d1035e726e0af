"""Each job as a command."""

from typing import Any

import click

from cli.base import progress_bar
from shared.database import reading
from shared.errors import Refused
from shared.logs import configure_logging
from shared.queue.attempt import Attempt
from shared.queue.flags import arguments_from, parameters_of
from shared.queue.history import get_run
from shared.queue.inline import run_by_hand
from shared.queue.jobs import Job
from shared.queue.tables import CANCELLED, DONE, FAILED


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
        if run.state in (FAILED, CANCELLED):
            raise Refused(f"Run {run.id} {'failed' if run.state == FAILED else 'was cancelled'}. {run.reason}")
        if run.state != DONE:
            click.echo(f"Run {run.id} is {run.state}. {run.reason}")

    return click.Command(job.name, callback=run_now, params=parameters_of(job), help=job.summary)
