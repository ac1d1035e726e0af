"""The stored files."""

import click

from cli.base import command
from shared.storage.owners import take_over
from taskflow import Refused


@command("storage:take-over")
@click.option("--yes", is_flag=True, help="Do not ask.")
def storage_take_over(yes: bool) -> None:
    """Own the files from before the database was moved."""
    question = "This installation will overwrite and prune the files of the one that it came from. Has that one gone?"
    if not yes and not click.confirm(question):
        raise Refused("Nothing was changed.")
    if not take_over():
        raise Refused("This database has had no other owner, so there is nothing to take over.")
    click.echo("The files from before the move now belong to this installation.")
