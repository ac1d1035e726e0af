"""The dashboard, for an installation that has no web app to mount it in."""

import signal
from contextlib import suppress

import click

from taskflow.base.errors import Refused
from taskflow.cli.base import command


@command("dashboard")
@click.option("--port", type=click.IntRange(0, 65535), default=8275, show_default=True, help="0 takes any free one.")
def dashboard(port: int) -> None:
    """Serve the dashboard to this machine alone, behind a token that it prints."""
    # Alembic and Flask are slow to import, and few commands need them.
    from taskflow.dashboard.loopback import BehindToken, listen
    from taskflow.migrations import pending_migrations

    if pending_migrations():
        raise Refused("The database is not up to date. Run `taskflow migrate`.")
    app = BehindToken()
    with listen(app, port) as server, suppress(KeyboardInterrupt):
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, signal.default_int_handler)
        click.echo(f"The dashboard is at {app.url(server.port)}\nCtrl-C stops it.")
        server.serve_forever()
