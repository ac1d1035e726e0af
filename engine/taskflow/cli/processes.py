"""Setting an installation up, starting its processes, and asking whether they are well."""

import os
import socket
import sys
from dataclasses import asdict

import click

from taskflow.base.errors import BadInput, Refused
from taskflow.base.options import queue_weights
from taskflow.cli.base import TASKFLOW, command, json_option, show_json
from taskflow.database import engine, reading
from taskflow.database.pools import Pool
from taskflow.hosting.keys import generate_key
from taskflow.hosting.logs import configure_logging
from taskflow.ledger.leases import BEAT, WORKER, live_processes
from taskflow.monitoring.stalls import stalls
from taskflow.schedule.loading import load
from taskflow.worker.until_empty import STOP_WHEN_EMPTY

HEALTH_SECONDS = 5


@click.command("key:generate")
def key_generate() -> None:
    """Print a new key, with which runs are encrypted."""
    click.echo(generate_key())


@command("migrate", needs_jobs=False)
def migrate() -> None:
    """Bring the database up to date."""
    from taskflow import migrations  # Alembic is slow to import, and few commands need it

    url = engine().url
    shown = url.difference_update_query([name for name in url.query if "password" in name or "secret" in name])
    click.echo(f"Database: {shown.render_as_string(hide_password=True)}")
    click.echo("\n".join(f"Applied {each}." for each in migrations.migrate()) or "The database is up to date.")


@click.command("queue:work", context_settings={"ignore_unknown_options": True})
@click.option("--queue", "queues", multiple=True, help="Only these queues, as in high:3,low. The numbers weigh them.")
@click.option("--stop-when-empty", is_flag=True, help="Exit when nothing is due or about to be retried.")
@click.argument("dramatiq_flags", nargs=-1, type=click.UNPROCESSED)
def queue_work(queues: tuple[str, ...], stop_when_empty: bool, dramatiq_flags: tuple[str, ...]) -> int:
    """Start workers. It passes on Dramatiq's flags, such as --processes, --threads and --worker-shutdown-timeout."""
    from dramatiq import cli as dramatiq_cli

    names = [f"{name}:{weight}" for name, weight in queue_weights(queues).items()]
    flags = ["taskflow.worker.main", *(["--processes", "1"] if stop_when_empty else []), *dramatiq_flags]
    if stop_when_empty:
        os.environ.setdefault(STOP_WHEN_EMPTY, "0")
    sys.argv = [*TASKFLOW, *sys.argv[1:]]  # what Dramatiq executes when it restarts itself
    options = dramatiq_cli.make_argument_parser().parse_args(flags + (["--queues", *names] if names else []))  # type: ignore[no-untyped-call]
    return int(dramatiq_cli.main(options))  # type: ignore[no-untyped-call]


@click.command("schedule:work")
def schedule_work() -> None:
    """Run the beat in the foreground."""
    import periodiq

    periodiq.main(periodiq.make_argument_parser().parse_args(["taskflow.beat.main"]))


@click.command("health")
@click.argument("kind", type=click.Choice([WORKER, BEAT], case_sensitive=False))
def health(kind: str) -> None:
    """Exit 0 if a worker or beat on this host holds a lease, and no worker here has stalled."""
    with Pool(HEALTH_SECONDS).in_use(), reading() as db:
        alive = [each for each in live_processes(db, kind) if each.host == socket.gethostname()]
        stalled = [each for each in stalls(db) if each.worker.id in {here.id for here in alive}]
    if not alive:
        raise Refused(f"No {kind} on this host holds a lease.")
    for each in stalled:
        raise Refused(f"The worker {each.worker.id} has stalled: it has a free thread, and run {each.run_id} is due.")
    click.echo(f"Alive: {', '.join(each.id for each in alive)}")


@click.command("doctor")
@click.option("--test-alert", is_flag=True, help="Also send a test alert to the webhook and to each address.")
@json_option
def doctor(test_alert: bool, as_json: bool) -> int:
    """Check the whole installation. Exits 1 on any finding."""
    from taskflow.monitoring.doctor import Result, examine, send_test_alerts

    try:
        configure_logging()
        load()
    except BadInput as error:
        results = [Result("settings", "problem", str(error), "Correct it in the settings or your modules.")]
    else:
        results = [*examine(), *(send_test_alerts() if test_alert else ())]
    if as_json:
        show_json([asdict(each) for each in results])
    else:
        for each in results:
            advice = f": {each.problem}\n{'':<12}Fix: {each.fix}" if each.problem else ""
            click.echo(f"{each.status:<12}{each.check}{advice}")
    return int(any(each.problem for each in results))
