"""The `runs:*` commands: the history of runs, and what a workflow is told."""

from collections.abc import Callable
from dataclasses import asdict
from datetime import datetime
from typing import Any

import click
from sqlalchemy.orm import Session

from taskflow.base import options
from taskflow.base.errors import BadInput, NotFound
from taskflow.base.masking import masked
from taskflow.base.plurals import plural
from taskflow.cli.base import ID, command, json_option, load_what_loads, show, show_json, show_text
from taskflow.clock import iso, parse_instant
from taskflow.database import reading, transaction
from taskflow.database.schema import MAX_ID
from taskflow.history import PastAttempt, Run, RunFilter, attempts_of, get_run, list_runs, output_of, secrets_of
from taskflow.jobs.workflow.step import step_name
from taskflow.ledger.failure_groups import group_name
from taskflow.ledger.run_filter import KINDS
from taskflow.ledger.signals import deliver_signal
from taskflow.ledger.tables import DONE, QUEUED, STATES
from taskflow.ledger.workflow_tables import Kind
from taskflow.operations import step_control
from taskflow.operations.names import known_name, known_queue
from taskflow.operations.run_values import Result, as_text, masked_arguments, masked_result
from taskflow.operations.step_history import Step, signals_of, steps_of
from taskflow.operations.text_tables import cell, text_table

_FILTERS = (
    click.option("--job", metavar="NAME", help="A job's or an entry's."),
    click.option("--queue"),
    click.option("--tag"),
    click.option("--request-id", metavar="ID", help="Only those that this request led to."),
    click.option("--unique-key", metavar="KEY"),
    click.option("--since", metavar="TIME", help="Only those created then or later. With no offset, it is UTC."),
    click.option("--until", metavar="TIME", help="Only those created before then."),
    click.option("--cause", help="An exception's class, or such as `timeout`, in any letter case."),
    click.option("--group", help="Only the failed runs of this group in `queue:failed --grouped`."),
    click.option("--kind", type=click.Choice(list(KINDS), case_sensitive=False), help="Only held workflows, or undos."),
    click.option("--schedule", metavar="NAME", help="Only this entry's."),
    click.option("--step", "step_id", metavar="ID", type=ID, help="Only this gather's parts. runs:show gives the id."),
    click.option("--state", type=click.Choice(STATES, case_sensitive=False)),
)


def filter_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """They go to `typed_filter`."""
    for option in reversed(_FILTERS):
        function = option(function)
    return function


@command("runs:list", needs_jobs=False)
@filter_options
@click.option("--limit", type=ID, default=50, show_default=True)
@json_option
def runs_list(limit: int, as_json: bool, **typed: Any) -> None:
    """List runs, newest first."""
    show_runs(typed_filter(**typed), limit, as_json=as_json)


@command("runs:show", needs_jobs=False)
@click.argument("run_id", metavar="ID", type=ID)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def runs_show(run_id: int, as_json: bool) -> None:
    """Show a run, with its arguments, result, steps and signals, and each attempt's output and traceback."""
    load_what_loads()  # whose limits say what it waits for
    with reading() as db:
        run = get_run(db, run_id)
        attempts, output = attempts_of(db, run), masked(output_of(db, run_id), secrets_of(db, run_id))
        arguments, result = masked_arguments(db, run), masked_result(db, run)
        steps, signals = steps_of(db, run_id, limit=MAX_ID), signals_of(db, run_id, limit=MAX_ID)
    if as_json:
        lists = {
            "attempts": [asdict(each) for each in attempts],
            "steps": [asdict(each) for each in steps],
            "signals": [{"name": name, "sent_at": sent_at} for name, sent_at in reversed(signals.items())],
        }
        show_json(asdict(run) | {"arguments": arguments} | result.as_fields() | {"output": output} | lists)
        return
    for name, value in asdict(run).items():
        if value not in (None, ()):
            click.echo(f"{name.replace('_', ' ').capitalize():<13}{cell(value)}")
    if arguments:
        click.echo("\nArguments")
        show_text(as_text(arguments), "  ")
    _show_result(run, result)
    _show_workflow(run, steps, signals)
    for attempt in attempts:
        _show_attempt(attempt)


# So that a negative number is a value.
@command("runs:signal", context_settings={"ignore_unknown_options": True}, needs_jobs=False)
@click.argument("run_id", metavar="ID", type=ID)
@click.argument("name")
@click.argument("value", metavar="[JSON]", default="")
def runs_signal(run_id: int, name: str, value: str) -> None:
    """Send a signal to a workflow. With no value, its wait gets true."""
    receipt = deliver_signal(run_id, name, step_control.signal_value(value))
    click.echo(step_control.after_signal(run_id, options.signal_name(name), receipt))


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


def typed_filter(
    job: str | None = None, since: str | None = None, until: str | None = None, **others: Any
) -> RunFilter:
    """From the options of a command. A blank one is refused, since an unset variable must not mean every run."""
    for name, text in (others | {"job": job, "since": since, "until": until}).items():
        if isinstance(text, str) and not text.strip():
            raise BadInput(f"--{name.replace('_', '-')} needs a value.")
    start, end = (parse_instant(text) if text else None for text in (since, until))
    if start and end and end <= start:
        raise BadInput("--until must be later than --since.")
    given: dict[str, Any] = {name: each.strip() if isinstance(each, str) else each for name, each in others.items()}
    given |= {"name": job, "group": given.get("group") and group_name(given["group"])}
    for option, find in (("name", known_name), ("schedule", known_name), ("queue", known_queue)):
        if given.get(option):
            given[option] = looked_up(find, given[option])
    return RunFilter(since=start, until=end, **given)


def looked_up(find: Callable[[Session, str], str], typed: str) -> str:
    """An unknown name gets only a warning, since it may be one of a deploy that is yet to come."""
    load_what_loads()
    try:
        with reading() as db:
            return find(db, typed)
    except NotFound as error:
        click.echo(f"Warning: {error}", err=True)
        return typed


def show_runs(only: RunFilter, limit: int, *, as_json: bool) -> None:
    if only.state in (None, QUEUED):
        load_what_loads()  # whose limits say what they wait for
    with reading() as db:
        rows = [asdict(run) for run in list_runs(db, only, limit=limit)]
    columns = ["id", "job", "state", "attempt", "schedule", "slot", "slots", "finished_at", "reason"]
    used = [name for name in columns if any(row[name] is not None for row in rows)]
    show(rows, used, as_json=as_json, empty="No run matches.")


def _show_result(run: Run, result: Result) -> None:
    """Unless the run is done, its state and reason have said why there is none."""
    if run.state == DONE and (result.missing or result.value is not None):
        click.echo("\nNo result" if result.missing else "\nResult")
        show_text(result.missing or as_text(result.value), "  ")


def _show_workflow(run: Run, steps: list[Step], signals: dict[str, datetime]) -> None:
    if steps:
        rows = [(each.id, each.name, each.kind, each.started_at, each.finished_at, _note(run, each)) for each in steps]
        click.echo("\n" + text_table(["Step", "Name", "Kind", "Started at", "Finished at", "Details"], rows))
    if signals:
        click.echo("\n" + text_table(["Signal", "Sent at"], reversed(signals.items())))


def _note(run: Run, step: Step) -> str:
    notes = ["cancelled by the workflow"] if step.cancelled else []
    if step.kind == Kind.GATHER:
        notes += [f"{step.parts[state]:,} {state}" for state in STATES if state in step.parts] or ["no parts"]
    if undo := step.undo:
        notes.append(
            f"{undo.job}: run {undo.run_id} is {undo.state}" if undo.run_id else f"{undo.job} if the run fails"
        )
    if step.failed or step.failures:
        notes.append("failed" if step.failed and step.failures < 2 else f"raised {plural(step.failures, 'time')}")
    if step.error:
        notes[-1:] = [f"{notes[-1]}: {step.error}"]
    if step.until and not (step.finished_at or run.finished_at):
        which = f" for {' or '.join(step.signals)}" if step.kind == Kind.ANY_SIGNAL else ""
        notes.append(f"waits{which} until {iso(step.until)}")
    return ", ".join([*notes, *(["timed out"] if step.timed_out else [])])


def _show_attempt(attempt: PastAttempt) -> None:
    until = f" to {iso(attempt.finished_at)}" if attempt.finished_at else ""
    click.echo(
        f"\nAttempt {attempt.attempt}: {attempt.ending}, on {attempt.worker}, from {iso(attempt.started_at)}{until}"
    )
    for text in filter(None, (attempt.output, attempt.traceback or attempt.reason)):
        show_text(text, "  ")
