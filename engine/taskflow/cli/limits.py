"""The `limits:*` commands: the limits that jobs share."""

from dataclasses import asdict

import click

from taskflow.admission.limit_control import known_limit, pause_limit, resume_limit, set_limit
from taskflow.base.plurals import plural
from taskflow.cli.base import command, json_option, load_what_loads, show, show_json
from taskflow.clock import iso
from taskflow.database import reading, transaction
from taskflow.monitoring.limit_statuses import (
    KeyUse,
    LimitStatus,
    after_change,
    after_pause,
    after_resume,
    limit_statuses,
)

_COLUMNS = ("name", "concurrency", "rate", "changed", "running", "starts", "waiting", "stopped")


@command("limits:list", needs_jobs=False)
@json_option
def limits_list(as_json: bool) -> None:
    """Show each shared limit's terms, use and waiting runs."""
    load_what_loads()
    with reading() as db:
        statuses = limit_statuses(db)
    if as_json:
        show_json([asdict(each) for each in statuses])
        return
    columns = [*_COLUMNS, "busiest_key"] if any(each.by_key for each in statuses) else _COLUMNS
    show([asdict(each) | _in_words(each) for each in statuses], columns, as_json=False, empty="No job has `limits`.")


@command("limits:pause", needs_jobs=False)
@click.argument("name")
def limits_pause(name: str) -> None:
    """Start no more runs under a shared limit."""
    name = _named(name)
    with transaction() as db:
        changed = pause_limit(db, name)
    click.echo(after_pause(name, changed=changed))


@command("limits:resume", needs_jobs=False)
@click.argument("name")
def limits_resume(name: str) -> None:
    """Undo limits:pause, and end the limit's postponements."""
    name = _named(name)
    with transaction() as db:
        changed = resume_limit(db, name)
    click.echo(after_resume(name, changed=changed))


@command("limits:set", needs_jobs=False)
@click.argument("name")
@click.option("--concurrency", metavar="N", type=int, help="How many may run at once.")
@click.option("--rate", metavar="R", help="How many may start, as in 100/minute.")
@click.option("--reset", is_flag=True, help="Go back to the code's terms.")
def limits_set(name: str, concurrency: int | None, rate: str | None, reset: bool) -> None:
    """Change a shared limit's terms, for all workers and until they are reset."""
    name = _named(name)
    with transaction() as db:
        terms = set_limit(db, name, concurrency=concurrency, rate=rate, reset=reset)
    click.echo(after_change(name, terms))


def _named(typed: str) -> str:
    load_what_loads()
    with reading() as db:
        return known_limit(db, typed)


def _in_words(status: LimitStatus) -> dict[str, str | None]:
    stops = {
        "paused": status.paused,
        f"postponed until {status.postponed_until and iso(status.postponed_until)}": status.postponed_until,
        f"{plural(status.postponed_keys, 'key')} postponed": status.postponed_keys,
    }
    return {
        "name": f"{status.name}, for each key" if status.by_key else status.name,
        "stopped": ", ".join(words for words, applies in stops.items() if applies) or "no",
        "busiest_key": _key_in_words(status.busiest_key) if status.busiest_key else None,
    }


def _key_in_words(use: KeyUse) -> str:
    whose = f"that of run {use.run}" if use.run else "one with no live run"
    until = f", postponed until {iso(use.postponed_until)}" if use.postponed_until else ""
    return f"{whose}: {use.running:,} running, {plural(use.starts, 'start')}, {use.waiting:,} waiting{until}"
