"""The queues, and acting on their runs."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from functools import partial
from typing import Any

import click
from sqlalchemy.orm import Session

from taskflow.base.errors import Refused
from taskflow.base.plurals import plural
from taskflow.cli.base import ID, command, json_option, load_what_loads, progress_bar, show
from taskflow.cli.runs import filter_options, looked_up, show_runs, typed_filter
from taskflow.database import reading, transaction
from taskflow.history import RunFilter, get_run
from taskflow.jobs.definition import find_job, known_jobs
from taskflow.jobs.workflow.step import step_name
from taskflow.ledger.pauses import clear_pause, queue_pause, set_pause
from taskflow.ledger.start_window import waiting_once
from taskflow.ledger.tables import FAILED, LIVE_STATES
from taskflow.monitoring.summaries import FailureGroup, QueueStatus, failure_groups, queue_statuses
from taskflow.operations import bulk, control, step_control
from taskflow.operations.names import known_queue, proper_name
from taskflow.operations.text_tables import text_table
from taskflow.schedule import operations


@command("queue:status", needs_jobs=False)
@json_option
def queue_status(as_json: bool) -> None:
    """Show what waits in each queue."""
    load_what_loads()
    with reading() as db:
        rows = [asdict(each) for each in queue_statuses(db)]
    show(rows, [each.name for each in fields(QueueStatus)], as_json=as_json, empty="There are no queues.")


@command("queue:failed", needs_jobs=False)
@click.option("--limit", type=ID, default=100, show_default=True)
@click.option("--grouped", is_flag=True, help="Count them by job, cause and message, the largest group first.")
@json_option
def queue_failed(limit: int, grouped: bool, as_json: bool) -> None:
    """List the runs that failed for good."""
    if not grouped:
        show_runs(RunFilter(state=FAILED), limit, as_json=as_json)
        return
    with reading() as db:
        groups, others = failure_groups(db, limit=limit)
    columns = [each.name for each in fields(FailureGroup)]
    show([asdict(each) for each in groups], columns, as_json=as_json, empty="No failed run is left.")
    if others:
        more = plural(others, "more run is", "more runs are")
        click.echo(f"{more} in smaller groups, or too far back to have been read.", err=as_json)


@command("queue:retry")
@click.argument("ids", metavar="[ID...|all]", nargs=-1)
@click.option("--job", metavar="NAME", help="All the failed runs of this job or entry.")
@click.option("--cause", help="All that failed with this class of exception, or such as `timeout`.")
@click.option("--group", help="All of this group in `queue:failed --grouped`.")
@click.option("--from", "step", metavar="STEP", help="For one workflow: run this step again, and all after it.")
@click.option("--yes", is_flag=True, help="With --from, do not ask first.")
def queue_retry(ids: tuple[str, ...], step: str | None, yes: bool, **typed: Any) -> int:
    """Queue failed runs again."""
    job, is_filtered = typed["job"], any(each is not None for each in typed.values())
    if step is not None:
        if len(ids) != 1 or not ids[0].strip().isdigit() or is_filtered:
            raise click.UsageError("--from takes the id of one run, and no --job, --cause or --group.")
        return _retry_from(ID(ids[0]), step_name(step), yes=yes)
    if not is_filtered:
        if not ids:
            raise click.UsageError("Give the ids of runs, `all`, --job, --cause or --group.")
        return _report("Retried", _on_failed(control.retry, ids))
    if [word.lower() for word in ids] not in ([], ["all"]):
        raise click.UsageError("--job, --cause and --group choose the runs, so give no ids with them.")
    with reading() as db:
        if job and job.strip() and not proper_name(db, job):
            find_job(job)  # says what may have been meant
    only = typed_filter(**typed, state=FAILED)
    return _report("Retried", bulk.apply_to_all(control.retry, only))


@command("queue:start")
@click.argument("ids", metavar="ID...", type=ID, nargs=-1, required=True)
def queue_start(ids: tuple[int, ...]) -> int:
    """Make delayed runs due now."""
    return _report("Ended the delay of", bulk.apply_to_each(control.start_now, ids))


@command("queue:forget", needs_jobs=False)
@click.argument("ids", metavar="ID...|all", nargs=-1, required=True)
def queue_forget(ids: tuple[str, ...]) -> int:
    """Delete failed runs."""
    return _report("Forgot", _on_failed(control.forget, ids))


@command("queue:cancel", needs_jobs=False)
@click.argument("ids", metavar="[ID...]", type=ID, nargs=-1)
@filter_options
@click.option("--yes", is_flag=True, help="With filters, do not ask first.")
def queue_cancel(ids: tuple[int, ...], yes: bool, **typed: Any) -> int:
    """Cancel queued, running or suspended runs, with their parts: these, or all that match."""
    if bool(ids) == any(each is not None for each in typed.values()):
        raise click.UsageError(f"Give the ids of runs, or filters such as --job{', but not both' if ids else ''}.")
    if typed["state"] not in (None, *LIVE_STATES):
        raise click.UsageError(f"A {typed['state']} run has ended. To cancel, --state is {' or '.join(LIVE_STATES)}.")
    broken = load_what_loads()

    def cancel(db: Session, run_id: int) -> None:
        if broken and get_run(db, run_id).job not in known_jobs():
            raise Refused(f"The job of run {run_id} did not load, and may have an on_cancel hook. Mend it first.")
        if problem := control.cancel(db, run_id):
            click.echo(problem)

    if ids:
        return _report("Cancelled", bulk.apply_to_each(cancel, ids))
    return _cancel_matching(typed_filter(**typed), cancel, yes=yes)


@command("queue:pause", needs_jobs=False)
@click.argument("queue")
def queue_pause_command(queue: str) -> None:
    """Start no more runs from a queue."""
    queue = looked_up(known_queue, queue)
    with transaction() as db:
        changed = set_pause(db, queue_pause(queue))
    click.echo(f"The queue {queue} is paused." if changed else f"The queue {queue} was paused already.")


@command("queue:resume", needs_jobs=False)
@click.argument("queue")
def queue_resume(queue: str) -> None:
    """Undo queue:pause."""
    with transaction() as db:
        changed = clear_pause(db, queue_pause(queue))
    click.echo(f"The queue {queue} is resumed." if changed else f"The queue {queue} was not paused.")


@command("down", needs_jobs=False)
def down() -> None:
    """Enter maintenance mode: runs wait and slots are skipped."""
    click.echo("Maintenance mode is on." if operations.down() else "Maintenance mode was on already.")


@command("up", needs_jobs=False)
def up() -> None:
    """Leave maintenance mode."""
    load_what_loads()
    click.echo("Maintenance mode is off." if operations.up() else "Maintenance mode was not on.")


def _retry_from(run_id: int, name: str, *, yes: bool) -> int:
    with transaction() as db:
        steps = step_control.steps_from(db, run_id, name)
    click.echo(
        f"Run {run_id} will forget {plural(len(steps), 'step')}, with their parts and signals, and take them again:"
    )
    click.echo(text_table(["Name", "Kind"], [(each.name, each.kind) for each in steps]))
    _ask("Go on?", "retry", yes=yes)
    retry = partial(control.retry_from, name=name, previewed=[each.id for each in steps])
    return _report("Retried", bulk.apply_to_each(retry, [run_id]))


def _cancel_matching(only: RunFilter, cancel: bulk.Action, *, yes: bool) -> int:
    if not (found := bulk.live_runs(only)):
        click.echo("No live run matches, so nothing was changed.")
        return 0
    groups = Counter((run.job, run.state) for run in found)
    click.echo(text_table(["Job", "State", "Runs"], [(*group, f"{n:,}") for group, n in sorted(groups.items())]))
    _ask(f"Cancel {plural(len(found), 'run')}, with their parts?", "cancel", yes=yes)
    return _report("Cancelled", bulk.cancel_all(only, [run.id for run in found], cancel), counted=len(found))


def _ask(question: str, verb: str, *, yes: bool) -> None:
    with suppress(click.Abort):  # there is nobody to ask
        yes = yes or click.confirm(question)
    if not yes:
        raise Refused(f"Nothing was changed. To {verb} without being asked, give --yes.")


def _on_failed(action: bulk.Action, words: Sequence[str]) -> bulk.Results:
    if [word.lower() for word in words] == ["all"]:
        return bulk.apply_to_all(action, RunFilter(state=FAILED))
    return bulk.apply_to_each(action, [ID(word) for word in words])


def _report(verb: str, results: bulk.Results, counted: int | None = None) -> int:
    done = refused = 0
    with waiting_once(), progress_bar(verb) as update:
        for refusal in results:
            done, refused = done + (refusal is None), refused + (refusal is not None)
            update(done, counted)
            if refusal:
                click.echo(f"Error: {refusal}", err=True)
    if done or not refused:
        click.echo(f"{verb} {plural(done, 'run')}.")
    if counted and (left := counted - done - refused):
        click.echo(f"{left:,} had changed already, perhaps along with another run.")
    return int(refused > 0)
