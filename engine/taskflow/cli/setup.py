"""Keys, migrations, and the list of jobs."""

import click

from taskflow.cli.base import command, json_option, show
from taskflow.database import engine
from taskflow.hosting.keys import generate_key
from taskflow.jobs.definition import known_jobs, public_jobs
from taskflow.jobs.flags import parameters_of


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


@command("jobs:list")
@click.option("--all", "internal_too", is_flag=True, help="Also the jobs that only code dispatches.")
@json_option
def jobs_list(internal_too: bool, as_json: bool) -> None:
    """List the jobs."""
    rows = [
        {
            **{name: getattr(job, name) for name in ("name", "tries", "backoff", "timeout", "concurrency", "summary")},
            "queue": job.queue_name,
            "priority": job.run_priority,
            "rate": job.rate and str(job.rate),
            "flags": " ".join(
                each.opts[0] if isinstance(each, click.Option) else each.opts[0].upper() for each in parameters_of(job)
            ),
        }
        for _, job in sorted((known_jobs() if internal_too else public_jobs()).items())
    ]
    show(rows, ["name", "queue", "tries", "flags", "summary"], as_json=as_json, empty="There are no jobs.")
