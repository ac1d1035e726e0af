"""Runs as they happen, for `taskflow dev`."""

from contextlib import suppress
from datetime import timedelta

import click
from sqlalchemy import ColumnElement, literal, select
from sqlalchemy.orm import Session

from taskflow import clock
from taskflow.database import OUTAGES, reading
from taskflow.history import get_runs, run_rows
from taskflow.hosting.logs import printable


class RunFeed:
    """Prints a line whenever a run changes state."""

    def __init__(self) -> None:
        self._since = clock.now()
        self._shown: dict[int, tuple[str, int]] = {}

    def print_changes(self) -> None:
        began = clock.now()
        with suppress(*OUTAGES), reading() as db:
            ids = _newest(db, "running") + _newest(db, "queued", run_rows.c.attempt > 0)
            for state in ("done", "failed", "skipped", "cancelled"):
                ids += _newest(db, state, run_rows.c.finished_at > self._since)
            found = get_runs(db, ids)
            for run in reversed(found):
                if self._shown.get(run.id) != (run.state, run.attempt):
                    line = f"{began:%H:%M:%S}Z run {run.id} {run.schedule or run.job} {run.state}"
                    click.echo(printable(f"{line}: {run.reason}" if run.reason else line))
            self._shown = {run.id: (run.state, run.attempt) for run in found}
            self._since = max(self._since, began - timedelta(seconds=5))  # a commit may follow its timestamp late


def _newest(db: Session, state: str, *conditions: ColumnElement[bool]) -> list[int]:
    in_state = run_rows.c.state == literal(state, literal_execute=True)  # no partial index serves a bound value
    newest = select(run_rows.c.id).where(in_state, *conditions).order_by(run_rows.c.id.desc())
    return list(db.scalars(newest.limit(200)))
