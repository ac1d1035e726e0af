"""What the commands share: their start-up, their parameter types and their output."""

import json
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

import click

from taskflow.base.errors import Refused
from taskflow.clock import iso
from taskflow.database.schema import MAX_ID
from taskflow.hosting.logs import configure_logging, printable
from taskflow.operations.text_tables import text_table
from taskflow.schedule.loading import load

ID = click.IntRange(1, MAX_ID)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
#: How to start another `taskflow` of this same installation. -P keeps a folder of that name out of it.
TASKFLOW = (sys.executable, "-P", "-m", "taskflow")


def command(
    name: str, context_settings: dict[str, Any] | None = None, *, needs_jobs: bool = True
) -> Callable[[Callable[..., Any]], click.Command]:
    """A command that needs the settings. Without `needs_jobs`, it works even while a job's file is broken."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        @wraps(function)
        def loaded(**given: Any) -> Any:
            configure_logging()
            if needs_jobs:
                load()
            return function(**given)

        return click.command(name, context_settings=context_settings)(loaded)

    return decorate


def load_what_loads() -> Refused | None:
    """For a command that is better with the jobs, and works without. Returns what kept some from loading."""
    try:
        load()
    except Refused as error:
        if click.get_current_context().meta.setdefault("taskflow.warned_of", error) is error:
            click.echo(f"Warning: {printable(str(error))}", err=True)
        return error
    return None


def show(rows: Sequence[Mapping[str, Any]], columns: Sequence[str], *, as_json: bool, empty: str) -> None:
    """A listing: every field as JSON, or the chosen columns as a table."""
    if as_json:
        show_json(rows)
    elif rows:
        header = [name.replace("_", " ").capitalize() for name in columns]
        click.echo(text_table(header, ([row[name] for name in columns] for row in rows)))
    else:
        click.echo(empty)


def show_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=iso))


def show_text(text: str, indent: str = "") -> None:
    """What a job printed or returned may come from a user, and must not drive the terminal."""
    click.echo(textwrap.indent("\n".join(map(printable, text.expandtabs().splitlines())), indent))


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yields a function to call with how much is done, of how much. The bar appears only on a terminal."""
    if not sys.stdout.isatty():
        yield lambda _done, _total: None
        return
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(transient=True) as progress:
        task = progress.add_task(escape(label), total=None, visible=False)
        yield lambda done, total: progress.update(task, completed=done, total=total, visible=True)
