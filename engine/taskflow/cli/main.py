"""The `taskflow` command: it finds the commands, and turns each error into one line and an exit code."""

import gc
import sys
from contextlib import suppress
from typing import NoReturn

import click
from sqlalchemy.exc import DBAPIError

from taskflow.base.errors import BadInput, Refused
from taskflow.cli import dashboard, job_commands, limits, processes, queue, runs, schedule
from taskflow.database import cause_of
from taskflow.hosting import current_host
from taskflow.hosting.logs import printable
from taskflow.jobs.definition import find_job, public_jobs
from taskflow.schedule.loading import enter_process, load


class Commands(click.Group):
    """The engine's commands, the host's, and one for each job."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args and not ctx.resilient_parsing:  # Click 8.1 would exit 0, and later ones raise an error of their own
            click.echo(ctx.get_help(), err=True)
            ctx.exit(2)
        return super().parse_args(ctx, args)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # The engine's come first, so that `queue:work` forks before anything of the host's is loaded.
        if found := self.commands.get(cmd_name.lower()) or built_in_commands().get(cmd_name.lower()):
            return found
        load()
        return job_commands.run_command(find_job(cmd_name, besides=built_in_commands()))

    def list_commands(self, ctx: click.Context) -> list[str]:
        names = set(self.commands)
        with suppress(Refused):  # help works without settings
            names |= built_in_commands().keys()
            load()
            names |= public_jobs().keys()
        return sorted(names)


taskflow = Commands(
    "taskflow",
    help="Background work that never goes missing. Every job is a command too.",
    commands=[
        each
        for module in (dashboard, job_commands, limits, processes, queue, runs, schedule)
        for each in vars(module).values()
        if isinstance(each, click.Command)
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def built_in_commands() -> dict[str, click.Command]:
    """All that are no job."""
    return {**{str(each.name): each for each in current_host().commands()}, **taskflow.commands}


def main(arguments: list[str] | None = None) -> NoReturn:
    if arguments is None:  # a process of its own, which would spend a fifth of its time taking the engine apart at exit
        gc.freeze()
    try:
        enter_process()
        sys.exit(taskflow.main(arguments, "taskflow", standalone_mode=False) or 0)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        _fail("Interrupted.", 130)
    except (Refused, OSError) as error:
        _fail(str(error), 2 if isinstance(error, BadInput) else 1)
    except DBAPIError as error:
        _fail(f"The database failed: {cause_of(error)}", 1)


def _fail(message: str, code: int) -> NoReturn:
    click.echo(f"Error: {printable(' '.join(message.split()))}", err=True)
    sys.exit(code)
