import shutil

import pytest
from sqlalchemy import update

from taskflow import job
from taskflow.database import transaction
from taskflow.database.schema import db_now
from taskflow.hosting import current_host
from taskflow.ledger.messages.publisher import flush_publisher
from taskflow.ledger.tables import runs
from taskflow.ledger.workflow_tables import steps
from taskflow.operations import control, step_control
from taskflow.testing import fresh_ledger
from tests.support.ledger import run


class OneThread:
    """A worker with a single thread, which the test drives."""

    def __init__(self, parts):
        self.parts = parts
        self.worker = None

    def work(self, most=10_000):
        """Until nothing is due. Returns the ids of the attempts' runs, in order."""
        self.worker, started, idle = self.worker or self.parts(threads=1), [], 0
        while idle < 3 and len(started) < most:
            flush_publisher()
            taken = self.worker.take()
            self.worker.execute(*taken.values())
            started += taken
            idle = 0 if taken else idle + 1
        self.worker.store()
        return started

    def restart(self):
        self.worker = None

    def end_the_wait(self, run_id):
        with transaction() as db:
            db.execute(update(runs).where(runs.c.id == run_id).values(run_at=db_now(-1)))
            db.execute(update(steps).where(steps.c.run_id == run_id).values(until=db_now(-1)))


@pytest.fixture
def worker(parts):
    return OneThread(parts)


@pytest.fixture
def operate():
    def operate(action, *arguments, **options):
        with transaction() as db:
            getattr(control if hasattr(control, action) else step_control, action)(db, *arguments, **options)

    return operate


class Shop:
    """Notes each call, and fails those that are broken."""

    def __init__(self):
        self.calls, self.broken = [], {}

    def do(self, what):
        self.calls.append(what)
        if what in self.broken:
            raise self.broken[what]
        return what


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def ledger(tmp_path, sqlite_template):
    """The plugin's, on a database that is migrated already, since that takes longer than most of these tests."""
    shutil.copy(sqlite_template, tmp_path / "test.db")
    with fresh_ledger(current_host(), tmp_path) as fresh:
        yield fresh


@pytest.fixture
def time_passes(no_entries, ledger):
    return lambda **duration: ledger.advance(allow_failures=True, **duration or {"hours": 1})


@pytest.fixture
def replayed(no_entries, ledger):
    """Runs the function as a workflow, with a new pass after every step, and returns the run."""

    def replayed(function, **options):
        run_id = job("flow", **{"tries": 1} | options)(function).dispatch()
        ledger.work(replay=True, allow_failures=True)
        return run(run_id)

    return replayed
