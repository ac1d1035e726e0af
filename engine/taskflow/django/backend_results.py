"""A run and its attempts, as a `TaskResult`."""

import hmac
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, cast

from django.conf import settings
from django.tasks import TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.utils import timezone
from sqlalchemy import Row, bindparam

from taskflow import clock
from taskflow.base.errors import RunFailed
from taskflow.base.stored_values import as_json
from taskflow.database import in_a_transaction, reading, transaction
from taskflow.django.backend_calls import PREFIX, AnyResult, AnyTask, Call, as_enqueued, task_at
from taskflow.hosting.keys import unseal
from taskflow.jobs.definition import Job
from taskflow.jobs.results import ENDINGS, result_in
from taskflow.ledger.claims import Ending, not_started
from taskflow.ledger.tables import DONE, FAILED, QUEUED, RUNNING, Cause, attempts, runs

#: A run's row, once for each of its past attempts.
Rows = Sequence[Row[*tuple[Any, ...]]]
FAILURES = (Ending.FAILED, Ending.PERMANENT, Ending.LOST)
_ID = re.compile(r"([1-9][0-9]{0,17})-([0-9a-f]+)")
_UNSTARTED = str(not_started("").reason).removesuffix(".")
_OF_THE_PAST = ("worker", "ending", "reason", "cause", "traceback", "started_at")
# One statement, so that an attempt that ends meanwhile is seen once.
_RUN = (
    ENDINGS.add_columns(*runs.c["arguments", "priority", "worker", "created_at", "started_at"])
    .add_columns(*(attempts.c[name].label(f"past_{name}") for name in _OF_THE_PAST))
    .select_from(runs.outerjoin(attempts))
    .where(runs.c.id == bindparam("run"))
    .order_by(attempts.c.attempt)
)


def read_result(result_id: object, job_for: Callable[[AnyTask], Job[..., Any]]) -> AnyResult:
    parts = _ID.fullmatch(result_id) if isinstance(result_id, str) else None
    rows = rows_of(int(parts[1])) if parts else []
    if not (parts and rows and rows[0].job.startswith(PREFIX) and rows[0].arguments):
        raise TaskResultDoesNotExist(result_id)
    given = as_json(stored := unseal(rows[0].arguments))
    if not hmac.compare_digest(str(given.get("suffix")).encode(), parts[2].encode()):
        raise TaskResultDoesNotExist(result_id)
    try:
        task = task_at(given["task"])
    except (ImportError, InvalidTask) as error:
        raise TaskResultDoesNotExist(f"{result_id} is of a task that this code lacks: {error}") from error
    return result_from(rows, task, cast(Call, job_for(task).signature.load(stored)))


def rows_of(run_id: int) -> Rows:
    """The caller's open transaction may have enqueued it."""
    with transaction() if in_a_transaction() else reading() as db:
        return db.execute(_RUN, {"run": run_id}).all()


def result_from(rows: Rows, task: AnyTask, call: Call) -> AnyResult:
    run = rows[0]
    past = [it for it in rows if it.past_ending not in (None, Ending.SUSPENDED) and not _never_started(it)]
    starts = [(each.past_worker, each.past_started_at) for each in past]
    if run.state in (RUNNING, DONE):
        starts.append((run.worker, run.started_at))
    errors = [_error_in(each) for each in past if each.past_ending in FAILURES]
    value = None if run.pending else result_in(run)
    if isinstance(value, RunFailed) and not (run.state == FAILED and errors):  # no attempt says why
        errors.append(error_without_an_exception(str(value), value.cause))
    result: AnyResult = TaskResult(
        task=as_enqueued(task, call, run.priority),
        id=f"{run.id}-{call['suffix']}",
        status=_status(run, value),
        enqueued_at=_djangos(run.created_at),
        started_at=_djangos(starts[0][1]) if starts else None,
        last_attempted_at=_djangos(starts[-1][1]) if starts else None,
        finished_at=None if run.pending else _djangos(run.finished_at),
        args=list(call["args"].values()),
        kwargs=call["kwargs"],
        backend=call["backend"],
        errors=errors,
        worker_ids=[worker for worker, _ in starts],
    )
    object.__setattr__(result, "_return_value", None if isinstance(value, RunFailed) else value)
    return result


def error_without_an_exception(why: str, cause: str | None) -> TaskError:
    path = "builtins.TimeoutError" if cause == Cause.TIMEOUT else "taskflow.RunFailed"
    return TaskError(exception_class_path=path, traceback=f"{path.removeprefix('builtins.')}: {why}\n")


def djangos_now() -> datetime:
    return _djangos(clock.now())


def _djangos(instant: datetime) -> datetime:
    """As `timezone.now()` would have given it."""
    return instant if settings.USE_TZ else timezone.make_naive(instant, timezone.get_default_timezone())


def _status(run: Row[*tuple[Any, ...]], value: object) -> Any:
    if run.pending:
        return TaskResultStatus.READY if run.state == QUEUED else TaskResultStatus.RUNNING
    return TaskResultStatus.FAILED if isinstance(value, RunFailed) else TaskResultStatus.SUCCESSFUL


def _never_started(row: Row[*tuple[Any, ...]]) -> bool:
    return bool(row.past_ending == Ending.HANDED_BACK and row.past_reason.startswith(_UNSTARTED))


def _error_in(row: Row[*tuple[Any, ...]]) -> TaskError:
    if row.past_traceback:
        return TaskError(exception_class_path=row.past_reason, traceback=unseal(row.past_traceback))
    return error_without_an_exception(row.past_reason, row.past_cause)
