"""Users and their tokens."""

from typing import Any

import click

from cli.base import command
from shared.users import tokens
from shared.users.accounts import NewUser, UserChanges, create_user, user_by_email
from taskflow import BadInput
from taskflow.cli import ID, json_option, show
from taskflow.database import reading, transaction
from workers.jobs.login_changed import announce_change
from workers.jobs.remind import update_user_and_reminders


@command("users:create")
@click.argument("email")
@click.option("--name", required=True)
@click.password_option(help="Asked for if it is left out.")
@click.option("--timezone", default="UTC", show_default=True)
@click.option("--admin", is_flag=True)
def users_create(**given: Any) -> None:
    """Create a user."""
    new = NewUser(**given)
    with transaction() as db:
        user = create_user(db, new)
    click.echo(f"Created {'admin' if user.admin else 'user'} {user.id}, {user.email}.")


@command("users:update")
@click.argument("address", metavar="EMAIL")
@click.option("--name")
@click.option("--email", help="A new address.")
@click.password_option(prompt_required=False, help="Asked for if it is given without a value.")
@click.option("--timezone")
@click.option("--admin/--no-admin", default=None)
@click.option("--active/--inactive", default=None)
@click.option("--reminders/--no-reminders", default=None)
@click.option("--assignment-mail/--no-assignment-mail", default=None)
def users_update(address: str, **given: Any) -> None:
    """Change, promote or deactivate a user."""
    changes = {name: value for name, value in given.items() if value is not None}
    if not changes:
        raise BadInput("Say what to change, such as --password, --admin or --inactive.")
    wanted = UserChanges(**changes)
    with transaction() as db:
        user_id = user_by_email(db, address).id
        user = update_user_and_reminders(db, user_id, wanted, lambda old: announce_change(old, wanted))
    click.echo(f"Changed {', '.join(changes)} of {user.email}.")


@command("tokens:create")
@click.argument("email")
@click.option(
    "--scope",
    type=click.Choice(tokens.SCOPES, case_sensitive=False),
    default=tokens.API,
    help="metrics and runs are for admins, and open only those routes. runs starts only jobs with http=True.",
)
@click.option("--label", help="What it is for.")
def tokens_create(email: str, scope: str, label: str | None) -> None:
    """Print a token for a program. It lasts until it is revoked."""
    with transaction() as db:
        _, secret = tokens.create_token(db, user_by_email(db, email), scope, label)
    click.echo(secret)


@command("tokens:list")
@json_option
def tokens_list(as_json: bool) -> None:
    """List programs' tokens."""
    with reading() as db:
        rows = [
            {"id": each.id, "email": email, "scope": each.scope, "label": each.label, "created_at": each.created_at}
            for each, email in tokens.list_tokens(db)
        ]
    show(rows, ["id", "email", "scope", "created_at", "label"], as_json=as_json, empty="There are no tokens.")


@command("tokens:revoke")
@click.argument("token_id", metavar="ID", type=ID)
def tokens_revoke(token_id: int) -> None:
    """End a program's token."""
    with transaction() as db:
        tokens.revoke_token(db, token_id)
    click.echo(f"Revoked token {token_id}.")
