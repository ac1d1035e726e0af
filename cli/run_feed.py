"""Runs as they happen, for `taskflow dev`."""

from contextlib import suppress
from datetime import timedelta

import click

from taskflow import clock
from taskflow.database import OUTAGES, reading
from taskflow.history import read_runs
from taskflow.hosting.logs import printable
from taskflow.ledger.tables import CANCELLED, DONE, FAILED, QUEUED, RUNNING, SKIPPED, runs, state_is


class RunFeed:
    """Prints a line whenever a run changes state."""

    def __init__(self) -> None:
        self._since = clock.now()
        self._shown: dict[int, tuple[str, int]] = {}

    def print_changes(self) -> None:
        began = clock.now()
        with suppress(*OUTAGES), reading() as db:
            found = read_runs(db, state_is(RUNNING) | (state_is(QUEUED) & (runs.c.attempt > 0)), limit=200)
            for state in (DONE, FAILED, SKIPPED, CANCELLED):
                found += read_runs(db, state_is(state), runs.c.finished_at > self._since, limit=200)
            for run in sorted(found, key=lambda run: run.id):
                if self._shown.get(run.id) != (run.state, run.attempt):
                    line = f"{began:%H:%M:%S}Z run {run.id} {run.schedule or run.job} {run.state}"
                    click.echo(printable(f"{line}: {run.reason}" if run.reason else line))
            self._shown = {run.id: (run.state, run.attempt) for run in found}
            self._since = max(self._since, began - timedelta(seconds=5))  # a commit may follow its timestamp late
