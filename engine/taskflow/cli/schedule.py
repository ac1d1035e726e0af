"""Operating the schedule."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from datetime import tzinfo
from itertools import islice

import click
from sqlalchemy.exc import DBAPIError

from taskflow import clock
from taskflow.base.errors import BadInput, Refused
from taskflow.base.plurals import plural
from taskflow.beat.planning import Minute
from taskflow.cli.base import TASKFLOW, command, json_option, load_what_loads, show, show_json
from taskflow.database import reading
from taskflow.hosting import current_host, settings
from taskflow.monitoring.watcher import Watcher
from taskflow.schedule import next_slots, operations
from taskflow.schedule.backfilling import BIG_BACKFILL, after_backfill, after_cancel
from taskflow.schedule.catalogue import RemovedEntry, find_entry, zone_of
from taskflow.schedule.entry import Entry
from taskflow.schedule.loading import load
from taskflow.schedule.pausing import after_pause, after_resume
from taskflow.schedule.spelling import local, local_and_utc, read_span, read_time
from taskflow.schedule.timing import Timing, parse_expression
from taskflow.schedule.why import past_slots, why, why_as_typed
from taskflow.worker.until_empty import STOP_WHEN_EMPTY

zone_option = click.option("--timezone", help="Read times that have no offset in this zone, not in the entry's.")


@command("schedule:list")
@json_option
def schedule_list(as_json: bool) -> None:
    """List the entries, and when each is next due in its zone."""
    rows = [asdict(each) for each in operations.list_entries()]
    for row in () if as_json else rows:
        row["next_due"] = row["next_due"] and local_and_utc(row["next_due"], clock.parse_zone(row["timezone"]))
        row["paused"] = f"with {row['paused_with']}" if row["paused_with"] else row["paused"]
        row["words"] += f"; skipped if {row['expires']} late" if row["expires"] else ""
    columns = ["name", "cron", "timezone", "next_due", "paused", "words"]
    show(rows, columns, as_json=as_json, empty="There are no entries.")


@command("schedule:history")
@click.argument("name")
@click.option("--limit", type=click.IntRange(1, 100_000), default=30, show_default=True)
@json_option
def schedule_history(name: str, limit: int, as_json: bool) -> None:
    """List an entry's past slots, each once, latest first."""
    with reading() as db:
        try:
            entry = find_entry(db, name)
            name, zone = entry.name, entry.timing.zone
        except RemovedEntry as removed:
            name, zone = removed.name, clock.parse_zone(zone_of(db, removed.name))
            click.echo("This entry is no longer in the schedule.", err=True)
        rows = [asdict(each) for each in past_slots(db, name, limit=limit)]
    for row in () if as_json else rows:
        reach = dict.fromkeys(local(each, zone) for each in (row["slot"], row["last_slot"]) if each)
        row |= {"run": row["id"], "slot": " to ".join(reach) or "Triggered", "slots": row["slots"] or len(reach)}
    show(rows, ["slot", "slots", "run", "state", "reason"], as_json=as_json, empty="It has had no slots yet.")


@command("schedule:run")
@click.option("--work", is_flag=True, help="Also execute what is queued.")
def schedule_run(work: bool) -> int:
    """Plan what is due, for a crontab line. Stays for the minute if an entry needs it."""
    minute = Minute(works=work)
    minute.tick()
    worker = None
    if work:
        environment = {**os.environ, STOP_WHEN_EMPTY: str(minute.until.timestamp() + 0.5)}
        worker = subprocess.Popen([*TASKFLOW, "queue:work", "--stop-when-empty"], env=environment)
    stayed = False
    try:
        stayed = minute.stay()
    finally:
        if worker and not stayed:
            worker.terminate()
        code = worker.wait() if worker else 0
    Watcher(minute.lease).watch()
    return int(code != 0)


@command("schedule:interrupt", needs_jobs=False)
def schedule_interrupt() -> None:
    """End each schedule:run that is staying for its minute."""
    operations.interrupt()
    click.echo("Each schedule:run will end within a second.")


@command("schedule:pause", needs_jobs=False)
@click.argument("name", required=False)
def schedule_pause(name: str | None) -> None:
    """Skip the slots of one entry, or of all."""
    load_what_loads()
    click.echo(after_pause(name, changed=operations.pause(name)))


@command("schedule:continue", needs_jobs=False)
@click.argument("name", required=False)
def schedule_continue(name: str | None) -> None:
    """Undo schedule:pause."""
    load_what_loads()
    click.echo(after_resume(name, changed=operations.resume(name)))


@command("schedule:trigger")
@click.argument("name")
def schedule_trigger(name: str) -> None:
    """Queue a run of an entry now, and print its id."""
    click.echo(operations.trigger(name))


@command("schedule:add")
@click.argument("name")
@click.option("--job", required=True, metavar='"JOB FLAGS"')
@click.option("--cron", required=True, metavar="EXPR")
@click.option("--timezone")
@click.option("--expires", metavar="DURATION", help="Skip a run that has not started this long after its slot.")
@click.option("--replace", is_flag=True, help="If it was added before, change it. It keeps its history and pause.")
def schedule_add(name: str, job: str, cron: str, timezone: str | None, expires: str | None, replace: bool) -> None:
    """Add an entry that runs a job. Running beats pick it up."""
    seconds = expires and re.fullmatch(r"[0-9]*\.?[0-9]+", expires.strip())
    entry = operations.add(
        name, job, cron, timezone, expires=float(seconds[0]) if seconds else expires, replace=replace
    )
    click.echo(f"{'Stored' if replace else 'Added'} {entry.name}: {entry.timing.words()} ({entry.timing.timezone}).")


@command("schedule:remove")
@click.argument("name")
def schedule_remove(name: str) -> None:
    """Remove an entry that schedule:add made."""
    operations.remove(name)
    click.echo(f"Removed {name}.")


@command("schedule:clear-cache", needs_jobs=False)
def schedule_clear_cache() -> None:
    """Let the runs that are live now block no more slots."""
    click.echo(f"Lifted {plural(operations.clear_cache(), 'block')}.")


@command("schedule:backfill")
@click.argument("name")
@click.option("--from", "start", required=True, metavar="T")
@click.option("--to", "end", required=True, metavar="T", help="A date alone is that whole day.")
@zone_option
@click.option("--dry-run", is_flag=True, help="Only count them.")
@click.option("--yes", is_flag=True, help=f"On a terminal, queue more than {BIG_BACKFILL} without asking.")
def schedule_backfill(name: str, start: str, end: str, timezone: str | None, dry_run: bool, yes: bool) -> None:
    """Queue the past slots of that time which have no run."""
    entry = _entry(name)
    zone, typed_in = entry.timing.zone, _typed_in(timezone)
    (first, _), (_, last) = (read_span(each, zone, otherwise=typed_in) for each in (start, end))
    if not (slots := operations.slots_to_backfill(entry.name, first, last)):
        click.echo(after_backfill(0))
        return
    reach = f"from {local_and_utc(slots[0], zone)} to {local_and_utc(slots[-1], zone)}"
    click.echo(f"{plural(len(slots), 'slot has', 'slots have')} no run, {reach}.")
    if dry_run:
        return
    if len(slots) > BIG_BACKFILL and not yes and sys.stdin.isatty() and not click.confirm("Queue them?"):
        raise Refused("Nothing was queued.")
    click.echo(after_backfill(len(operations.backfill(entry.name, slots[0], slots[-1], at_most=len(slots)))))
    click.echo(f"To take that back: taskflow schedule:cancel-backfill {shlex.quote(entry.name)}")


@command("schedule:cancel-backfill")
@click.argument("name")
@click.option("--tag", help="Only the backfill whose runs have this tag.")
def schedule_cancel_backfill(name: str, tag: str | None) -> None:
    """Cancel the entry's backfilled runs that have not ended."""
    click.echo(after_cancel(operations.cancel_backfill(name, tag)))


@command("schedule:why")
@click.argument("name")
@click.option("--at", metavar="T", help="A time, or a date for that whole day. By default, its latest slot.")
@zone_option
@json_option
def schedule_why(name: str, at: str | None, timezone: str | None, as_json: bool) -> None:
    """Say what became of an entry at a time."""
    entry = _entry(name)
    answer = why_as_typed(entry, at, otherwise=_typed_in(timezone)) if at else why(entry.name)
    if as_json:
        show_json([asdict(answer)])
    else:
        click.echo(answer.explanation)


@click.command("schedule:next")
@click.argument("what", metavar="EXPR|NAME")
@click.option("--timezone", help="Of an expression. By default, the schedule's.")
@click.option("--after", metavar="T")
@click.option("--count", type=click.IntRange(1, 100_000), default=5, show_default=True)
@json_option
def schedule_next(what: str, timezone: str | None, after: str | None, count: int, as_json: bool) -> None:
    """Show the next slots of a cron expression or an entry."""
    if (timing := _timing_of_entry(what)) and timezone:
        raise BadInput("An entry has a zone of its own, so --timezone is only for an expression.")
    zone = timing.zone if timing else clock.parse_zone(timezone or _default_zone())
    start = read_time(after, zone) if after else clock.now()
    if timing:
        slots = list(islice(timing.slots(start), count))
    else:
        slots = next_slots(what, timezone=zone.key, after=start, count=count)
    if as_json:
        show_json(slots)
        return
    for slot in slots:
        click.echo(f"{local_and_utc(slot, zone)}  {slot.astimezone(zone):%A}")


def _default_zone() -> str:
    """An expression needs neither a key nor a database, so the other settings may be missing."""
    try:
        return settings().schedule_timezone
    except BadInput:
        return os.environ.get(current_host().settings_class.variable("schedule_timezone")) or "UTC"


def _timing_of_entry(what: str) -> Timing | None:
    """None if it is a cron expression, or is meant as one."""
    with suppress(BadInput):
        parse_expression(what)
        return None
    try:
        load()
        return _entry(what).timing
    except (Refused, DBAPIError):
        if re.fullmatch(r"[A-Za-z]\S*", what):
            raise
        return None


def _entry(name: str) -> Entry:
    with reading() as db:
        return find_entry(db, name)


def _typed_in(timezone: str | None) -> tzinfo | None:
    return clock.parse_zone(timezone) if timezone else None
