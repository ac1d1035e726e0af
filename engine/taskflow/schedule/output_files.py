"""An entry's output files.

The ledger keeps only the ends of a long output, so the attempt itself spools all of it and writes the files as it ends.
It leaves a receipt, since a run can end first: by `completing()`, by its timeout, or with its worker's death.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta

from sqlalchemy import ColumnElement, exists, select, update
from sqlalchemy.orm import Session

from taskflow import clock
from taskflow.base.errors import Interrupted, Permanent, Postpone, Skip
from taskflow.database import OUTAGES, reading, transaction, upsert
from taskflow.database.errors import outlast_outage
from taskflow.database.schema import db_now
from taskflow.history import Run
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.output import Copy, is_exact
from taskflow.ledger.claims import Ending
from taskflow.ledger.tables import DONE, attempts, leases
from taskflow.schedule.entry import Entry
from taskflow.schedule.tables import output_receipts as receipts

CHUNK = 256 * 1024
#: How long after a run's end its hooks wait for the files.
WAIT_AFTER_SUCCESS, WAIT_AFTER_FAILURE = timedelta(hours=6), timedelta(minutes=1)

#: Takes a path, the content, and whether to append.
WriteFile = Callable[[str, Iterable[bytes], bool], None]


class _Spool:
    """A full disk must not fail the job's `print`, so the error waits until the content is asked for."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._error: OSError | None = None

    def write(self, data: bytes) -> None:
        try:
            if self._error is None:
                self._file.write(data)
        except OSError as error:
            self._error = error

    def chunks(self) -> Iterator[bytes]:
        if self._error:
            raise OSError(f"The worker's temporary folder could not hold the output: {self._error.strerror}.")
        self._file.seek(0)
        return iter(lambda: self._file.read(CHUNK), b"")

    def close(self) -> None:
        with suppress(OSError):  # closing flushes, and a full disk has been reported already
            self._file.close()


@contextmanager
def copying_output(entry: Entry, attempt: Attempt, write: WriteFile) -> Iterator[Copy]:
    """A file that cannot be written fails the run for good, since another try would repeat the work."""
    with transaction() as db:
        # A claim that never started may have had this number.
        row = upsert(receipts).values(run_id=attempt.id, attempt=attempt.attempt)
        fresh = {"settled": False, "problem": None}
        db.execute(row.on_conflict_do_update(index_elements=list(receipts.primary_key), set_=fresh))
        if db.scalar(select(exists().where(attempts.c.run_id == attempt.id, attempts.c.ending == Ending.SUSPENDED))):
            # A workflow goes on where its last pass ended.
            entry = replace(entry, output_files=tuple((path, True) for path, _ in entry.output_files))
    with closing(_Spool()) as spool:
        try:
            yield spool.write
        except (Skip, Postpone):
            if attempt.stored == DONE:
                _finish(entry, attempt, spool, write)
            raise
        except BaseException as error:
            is_cut_short = type(error) is Interrupted or not attempt.has_started
            was_stopped = attempt.outcome.ending is not Ending.FAILED if attempt.outcome else is_cut_short
            if was_stopped and attempt.stored != DONE:  # cancelled, or handed back to start again
                raise
            problem = _finish(entry, attempt, spool, write)
            if not (problem and isinstance(error, SystemExit) and not error.code):
                raise
        else:
            problem = _finish(entry, attempt, spool, write)
    if problem:
        raise Permanent(problem)


def settle_output(entry: Entry, run: Run, kept: str, write: WriteFile) -> str | None:
    """For the run that follows `run`. Returns what is wrong with the files, unless the run's own state shows it."""
    alive = exists().where(leases.c.id == run.worker, leases.c.expires_at > db_now())
    with reading() as db:
        receipt = db.execute(select(receipts, alive.label("alive")).where(_of(run.id, run.attempt))).first()
    if receipt and receipt.settled:
        return receipt.problem if run.state == DONE else None
    if receipt and receipt.alive and not receipt.problem:
        waited = clock.now() - (run.finished_at or run.created_at)
        if waited < (WAIT_AFTER_SUCCESS if run.state == DONE else WAIT_AFTER_FAILURE):
            raise Postpone(
                f"run {run.id} is still writing its output.", seconds=min(max(waited.total_seconds(), 1), 60)
            )
        return f"The worker of run {run.id} has not written its output files yet." if run.state == DONE else None
    # Its worker wrote nothing, so what the ledger kept is all there is.
    if problem := _write_all(entry, lambda: [kept.encode()], write):
        return problem
    if run.state == DONE and (receipt or not is_exact(kept)):
        problem = f"The worker of run {run.id} did not write its output files. They hold only what the ledger kept."
    settled = {"settled": True, "problem": problem}
    row = upsert(receipts).values(run_id=run.id, attempt=run.attempt, **settled)
    with transaction() as db:
        db.execute(row.on_conflict_do_update(index_elements=list(receipts.primary_key), set_=settled))
    return problem


def give_up_output(db: Session, attempt: Attempt) -> None:
    """Its own process has died, though its worker lives. So its hooks are not to wait for the files."""
    unwritten = _of(attempt.id, attempt.attempt) & ~receipts.c.settled
    db.execute(update(receipts).where(unwritten).values(problem="Its process died."))


def _finish(entry: Entry, attempt: Attempt, spool: _Spool, write: WriteFile) -> str | None:
    if problem := _write_all(entry, spool.chunks, write):
        attempt.output.write(f"{problem}\n")

    def leave_receipt() -> None:
        with transaction() as db:
            db.execute(update(receipts).where(_of(attempt.id, attempt.attempt)).values(settled=True, problem=problem))

    with suppress(*OUTAGES):
        outlast_outage(leave_receipt)  # without it, the files would be written again
    return problem


def _write_all(entry: Entry, content: Callable[[], Iterable[bytes]], write: WriteFile) -> str | None:
    """One that fails stops no other."""
    problems = []
    for path, append in entry.output_files:
        try:
            write(path, content(), append)
        except Exception as error:
            problems.append(f"Writing {path} failed. {error}")
    return " ".join(problems) or None


def _of(run_id: int, attempt: int) -> ColumnElement[bool]:
    return (receipts.c.run_id == run_id) & (receipts.c.attempt == attempt)
