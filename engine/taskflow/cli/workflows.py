"""Acting on a workflow: signals, and settling a renamed step."""

import click

from taskflow.base import options
from taskflow.base.errors import Refused
from taskflow.cli.base import ID, command
from taskflow.database import transaction
from taskflow.jobs.workflow.step import step_name
from taskflow.ledger.signals import deliver_signal
from taskflow.operations import step_control
from taskflow.operations.step_history import NOT_COUNTED, signal_value


# So that a negative number is a value.
@command("runs:signal", context_settings={"ignore_unknown_options": True}, needs_jobs=False)
@click.argument("run_id", metavar="ID", type=ID)
@click.argument("name")
@click.argument("value", metavar="[JSON]", default="")
def runs_signal(run_id: int, name: str, value: str) -> None:
    """Send a signal to a workflow. With no value, its wait gets true."""
    receipt, name = deliver_signal(run_id, name, signal_value(value)), options.signal_name(name)
    if not receipt.counted:
        raise Refused(NOT_COUNTED)
    click.echo(f"Sent {name!r} to run {run_id}. {receipt.remark(name) or ''}".strip())


@command("runs:rename-step", needs_jobs=False)
@click.argument("run_id", metavar="ID", type=ID)
@click.argument("old")
@click.argument("new")
def runs_rename_step(run_id: int, old: str, new: str) -> None:
    """Give a recorded step the name that the code now has for it. With the same name, accept its new arguments."""
    with transaction() as db:
        step_control.rename_step(db, run_id, step_name(old), new)
    click.echo(f"Renamed the step {old!r} of run {run_id} to {new!r}.")


@command("runs:forget-step", needs_jobs=False)
@click.argument("run_id", metavar="ID", type=ID)
@click.argument("name")
def runs_forget_step(run_id: int, name: str) -> None:
    """Say that a step is gone from the code. To call one again, use `queue:retry --from`."""
    with transaction() as db:
        step_control.forget_step(db, run_id, step_name(name))
    click.echo(f"Forgot the step {name!r} of run {run_id}.")
