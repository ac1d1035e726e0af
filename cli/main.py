"""The `taskflow` command: it finds the commands, and turns each error into one line and an exit code."""

import sys
from contextlib import suppress
from typing import NoReturn

import click
from pydantic import ValidationError
from sqlalchemy.exc import DBAPIError

from cli.job_commands import run_command
from shared.database import cause_of
from shared.discovery import import_all
from shared.errors import BadInput, Refused
from shared.fields import problems_of, spell_problems
from shared.logs import printable
from shared.queue.jobs import find_job, public_jobs
from shared.storage import StorageError
from workers.loading import load


class Commands(click.Group):
    """The built-in commands, and one for each job."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if built_in := self.commands.get(cmd_name.lower()):
            return built_in
        load()
        return run_command(find_job(cmd_name, besides=self.commands))

    def list_commands(self, ctx: click.Context) -> list[str]:
        with suppress(Refused):  # help works without settings
            load()
            return sorted({*self.commands, *public_jobs()})
        return sorted(self.commands)


taskflow = Commands(
    "taskflow",
    help="Tasks, and background work that never goes missing. Every job is a command too.",
    commands=[
        each
        for module in import_all("cli.commands")
        for each in vars(module).values()
        if isinstance(each, click.Command)
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def main(arguments: list[str] | None = None) -> NoReturn:
    try:
        sys.exit(taskflow.main(arguments, "taskflow", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        _fail("Interrupted.", 130)
    except ValidationError as error:
        _fail(spell_problems(problems_of(error)), 2)
    except (Refused, StorageError, OSError) as error:
        _fail(str(error), 2 if isinstance(error, BadInput) else 1)
    except DBAPIError as error:
        _fail(f"The database failed: {cause_of(error)}", 1)


def _fail(message: str, code: int) -> NoReturn:
    click.echo(f"Error: {printable(' '.join(message.split()))}", err=True)
    sys.exit(code)
