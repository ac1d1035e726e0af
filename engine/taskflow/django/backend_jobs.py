"""The job that stands for one of Django's tasks, and what it does in an attempt."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import format_exception
from typing import Any

from django.tasks import TaskContext, TaskResultStatus, task_backends
from django.tasks.base import TaskError
from django.tasks.signals import task_finished, task_started

from taskflow.base import stored_values
from taskflow.base.errors import Interrupted, Permanent, Postpone, Skip, Suspended
from taskflow.base.forks import ForkEndsHere
from taskflow.database import outlast_outage
from taskflow.django.backend_calls import AnyResult, AnyTask, Call, as_json, job_name, path_of, task_at
from taskflow.django.backend_results import FAILURES, djangos_now, error_without_an_exception, result_from, rows_of
from taskflow.jobs.attempt import current_attempt
from taskflow.jobs.broker import broker
from taskflow.jobs.definition import Job
from taskflow.jobs.executor import class_path, naming_errors_in_full
from taskflow.ledger.claims import Ending
from taskflow.ledger.tables import RUNNING

_defining = threading.RLock()


class TaskJob(Job[..., Any]):
    """It calls the task at its own path, whatever a run's arguments say."""

    def __init__(self, task: AnyTask) -> None:
        path, self._is_async = path_of(task), inspect.iscoroutinefunction(task.func)

        @naming_errors_in_full
        def perform(
            task: str,
            args: dict[str, Any],
            kwargs: dict[str, Any],
            backend: str,
            queue_name: str,
            run_after: str | None,
            suffix: str,
        ) -> Any:
            call = Call(
                task=task,
                args=args,
                kwargs=kwargs,
                backend=backend,
                queue_name=queue_name,
                run_after=run_after,
                suffix=suffix,
            )
            return _Execution(task_at(path), call).perform()

        perform.__doc__ = task.func.__doc__
        super().__init__(perform, job_name(path), queue=task.queue_name, tries=1, internal=True)

    @property
    def is_async(self) -> bool:
        """Its function then returns a coroutine, once it has done what blocks."""
        return self._is_async


def job_for(task: AnyTask) -> TaskJob:
    with _defining:
        found = broker.actors.get(job_name(path_of(task)))
        return found if isinstance(found, TaskJob) else TaskJob(task)


def find_job(name: str, arguments: str) -> None:
    """The path comes from the encrypted arguments, so a write to the table cannot have a module imported."""
    path = stored_values.as_json(arguments).get("task")
    if isinstance(path, str) and job_name(path) == name:
        job_for(task_at(path))


class _Execution:
    """A receiver that raises is logged by Django, and changes nothing about the run."""

    def __init__(self, task: AnyTask, call: Call) -> None:
        self._attempt = current_attempt()
        if not (rows := outlast_outage(lambda: rows_of(self._attempt.id))) or rows[0].state != RUNNING:
            raise Interrupted  # it has been ended since its claim
        self._result: AnyResult = result_from(rows, task, call)
        # A worker may have other settings than the process that enqueued it.
        self._sender = type(
            task_backends[call["backend"] if call["backend"] in task_backends.settings else task.backend]
        )

    def perform(self) -> Any:
        task_started.send_robust(self._sender, task_result=self._result)
        if inspect.iscoroutinefunction(self._result.task.func):
            return self._perform_async()
        try:
            with _as_a_task():
                self._succeed(self._call())
        except BaseException as error:
            if self._fails_for_good(error):  # in the handler, where Django's own receiver looks for the exception
                task_finished.send_robust(self._sender, task_result=self._result)
            raise
        task_finished.send_robust(self._sender, task_result=self._result)
        return self._result.return_value

    async def _perform_async(self) -> Any:
        try:
            with _as_a_task():
                self._succeed(await self._call())
        except BaseException as error:
            if self._fails_for_good(error):
                await task_finished.asend_robust(self._sender, task_result=self._result)
            raise
        await task_finished.asend_robust(self._sender, task_result=self._result)
        return self._result.return_value

    def _call(self) -> Any:
        result = self._result
        context: list[Any] = [TaskContext(task_result=result)] if result.task.takes_context else []
        return result.task.func(*context, *result.args, **result.kwargs)

    def _succeed(self, value: Any) -> None:
        object.__setattr__(self._result, "_return_value", as_json(value))
        self._finish(TaskResultStatus.SUCCESSFUL)

    def _fails_for_good(self, error: BaseException) -> bool:
        """If it does, the result now says so."""
        attempt = self._attempt
        if outcome := attempt.outcome:  # it was ended from outside
            is_final = outcome.ending is Ending.CANCELLED or (outcome.ending in FAILURES and attempt.claim.last_try)
            found = error_without_an_exception(str(outcome.reason), outcome.cause)
        elif isinstance(error, Skip):
            is_final, found = True, error_without_an_exception(str(error), None)
        else:
            is_final = isinstance(error, Permanent) or (
                attempt.claim.last_try and not isinstance(error, Postpone | Suspended)
            )
            found = TaskError(exception_class_path=class_path(error), traceback="".join(format_exception(error)))
        if is_final:
            self._result.errors.append(found)
            self._finish(TaskResultStatus.FAILED)
        return is_final

    def _finish(self, status: Any) -> None:
        object.__setattr__(self._result, "status", status)
        object.__setattr__(self._result, "finished_at", djangos_now())


@contextmanager
def _as_a_task() -> Iterator[None]:
    """To Django, a task that exits has failed. A job that exits with 0 is done."""
    try:
        with ForkEndsHere():
            yield
    except SystemExit as error:
        if error.code not in (0, None):
            raise
        raise SystemExit("The task called sys.exit().") from error
