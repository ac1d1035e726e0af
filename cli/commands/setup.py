"""Fresh databases and demo data."""

import click

from cli.base import command
from shared.environment.guard import describe
from shared.environment.local_use import adopt_as_local
from shared.seeding import DEMO_TASKS, DEMO_USERS, seed
from taskflow import Refused
from taskflow.cli import progress_bar
from taskflow.database import engine
from taskflow.operations import plural

force_option = click.option("--force", is_flag=True, help="Even in a database that may be a deployment's.")


@command("migrate:fresh")
@click.option("--seed", "with_seed", is_flag=True, help="Then add demo data.")
@force_option
def migrate_fresh(with_seed: bool, force: bool) -> None:
    """Drop TaskFlow's tables and migrate anew."""
    from shared import migrations

    migrations.migrate_fresh(force=force)
    click.echo("TaskFlow's tables are empty and up to date.")
    if with_seed:
        _seed(DEMO_USERS, DEMO_TASKS, force)


@command("db:seed")
@click.option("--users", type=click.IntRange(0), default=DEMO_USERS, show_default=True)
@click.option("--tasks", type=click.IntRange(0), default=DEMO_TASKS, show_default=True)
@force_option
def db_seed(users: int, tasks: int, force: bool) -> None:
    """Add demo users and tasks."""
    _seed(users, tasks, force)


@click.command("db:mark-local")
@click.option("--yes", is_flag=True, help="Do not ask.")
def db_mark_local(yes: bool) -> None:
    """Let local processes use a copy of a deployed database."""
    name = describe(engine().url)
    if not yes and not click.confirm(f"Local commands will be able to erase {name}. Is it free of any deployment?"):
        raise Refused("Nothing was changed.")
    adopt_as_local()
    click.echo(f"The database {name} is now local.")


def _seed(users: int, tasks: int, force: bool) -> None:
    with progress_bar("Tasks") as update:
        seed(users, tasks, lambda done: update(done, tasks), force=force)
    click.echo(f"Added {plural(users, 'user')} and {plural(tasks, 'task')}.")
