"""A backend for `django.tasks`. Each task is a job of its own name, and each result is a run."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from django.apps import apps
from django.core import checks
from django.tasks import TaskResult, TaskResultStatus, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, InvalidTaskBackend
from django.tasks.signals import task_enqueued
from django.utils import timezone
from django.utils.module_loading import autodiscover_modules

from taskflow.base import options
from taskflow.base.errors import BadInput
from taskflow.django.backend_calls import PREFIX, AnyResult, AnyTask, as_json, call_of, path_of, task_at
from taskflow.django.backend_jobs import find_job, job_for
from taskflow.django.backend_results import djangos_now, read_result
from taskflow.worker.discovery import finders

_POLICY: dict[str, Callable[[Any], object]] = {
    "tries": partial(options.count, "tries"),
    "backoff": options.backoff,
    "timeout": partial(options.seconds, "timeout", least=0.001),
}
_NOT_INSTALLED = 'taskflow.django.Backend needs "taskflow.django" in INSTALLED_APPS.'


class Backend(BaseTaskBackend):
    """Django's own `aenqueue` and `aget_result` suit it: they call these in the thread that has the transaction."""

    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def validate_task(self, task: AnyTask) -> None:
        """Django calls this as a task is defined, which is how a worker comes to know it."""
        super().validate_task(task)
        try:
            options.queue_name(task.queue_name)
        except BadInput as error:
            raise InvalidTask(str(error)) from None
        job_for(task)

    def enqueue(self, task: AnyTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "TaskResult[Any, Any]":
        self.validate_task(task)
        _refuse_if_out_of_reach(task)
        try:
            args, kwargs = as_json(args), as_json(kwargs)
        except TypeError as error:
            raise TypeError(f"{error}. A task's arguments must be JSON. For a model, pass its key.") from None
        at = task.run_after
        if at is not None and timezone.is_naive(at):
            at = timezone.make_aware(at, timezone.get_default_timezone())
        dispatcher = job_for(task).using(queue=task.queue_name, priority=int(task.priority), at=at)
        call = call_of(task, args, kwargs, backend=self.alias, suffix=secrets.token_hex(12))
        enqueued_at = djangos_now()
        run_id = replace(dispatcher, options={**dispatcher.options, **self._policy}).dispatch(**call)
        result: AnyResult = TaskResult(
            task=task,
            id=f"{run_id}-{call['suffix']}",
            status=TaskResultStatus.READY,
            enqueued_at=enqueued_at,
            started_at=None,
            last_attempted_at=None,
            finished_at=None,
            args=args,
            kwargs=kwargs,
            backend=self.alias,
            errors=[],
            worker_ids=[],
        )
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> AnyResult:
        return read_result(result_id, job_for)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        return [checks.Error(problem, id=f"taskflow.{code}") for code, problem in self._problems()]

    def _problems(self) -> Iterator[tuple[str, str]]:
        if not apps.is_installed("taskflow.django"):
            yield "E101", _NOT_INSTALLED
        try:
            self._read_options()
        except InvalidTaskBackend as error:
            yield "E102", str(error)
        for name in sorted(self.queues, key=str):
            try:
                options.queue_name(name)
            except BadInput as error:
                yield "E103", f"TASKS[{self.alias!r}]['QUEUES']: {error}"

    @cached_property
    def _policy(self) -> dict[str, Any]:
        """Without the app, a run would not be in the project's transaction, or even in its database."""
        if not apps.is_installed("taskflow.django"):
            raise InvalidTaskBackend(_NOT_INSTALLED)
        return self._read_options()

    def _read_options(self) -> dict[str, Any]:
        try:
            options.refuse_unknown(self.options, _POLICY)
            return {name: _POLICY[name](value) for name, value in self.options.items()}
        except BadInput as error:
            raise InvalidTaskBackend(f"TASKS[{self.alias!r}]['OPTIONS']: {error}") from None


def load_tasks() -> None:
    """Most are in an app's `tasks.py`. A worker finds the others from their runs."""
    if any(isinstance(each, Backend) for each in task_backends.all()):
        finders[PREFIX] = find_job
        autodiscover_modules("tasks")


def _refuse_if_out_of_reach(task: AnyTask) -> None:
    """Now, since its run would wait for ever."""
    try:
        is_there = task.func.__module__ != "__main__" and task_at(path_of(task)).func is task.func
    except (ImportError, InvalidTask):
        is_there = False
    if not is_there:
        raise InvalidTask(
            f"A worker could not import this task as {task.module_path}. "
            "Put @task on its function, in a module that is not the main script."
        )
