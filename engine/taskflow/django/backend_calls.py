"""A call of one of Django's tasks, as the arguments of a run."""

import hashlib
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from datetime import datetime
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias, TypedDict

from django.tasks import Task, TaskResult
from django.tasks.exceptions import InvalidTask
from django.utils.json import normalize_json

# Quoted, since only their stubs are generic.
AnyTask: TypeAlias = "Task[..., Any]"
AnyResult: TypeAlias = "TaskResult[..., Any]"
PREFIX = "task:"
_MAX_NAME = 120


class Call(TypedDict):
    #: As `module:name`.
    task: str
    #: By their parameters' names, so that a password among them is masked as a job's is.
    args: dict[str, Any]
    kwargs: dict[str, Any]
    backend: str
    queue_name: str
    run_after: str | None
    #: The random part of its result's id. A run's own id can be guessed, and SQLite reuses one that was rolled back.
    suffix: str


def call_of(task: AnyTask, args: Sequence[Any], kwargs: Mapping[str, Any], *, backend: str, suffix: str) -> Call:
    names = _positional_names(task.func)[bool(task.takes_context) :]
    return Call(
        task=path_of(task),
        args={names[place] if place < len(names) else str(place): each for place, each in enumerate(args)},
        kwargs=dict(kwargs),
        backend=backend,
        queue_name=str(task.queue_name),
        run_after=task.run_after.isoformat() if task.run_after else None,
        suffix=suffix,
    )


def as_enqueued(task: AnyTask, call: Call, priority: int) -> AnyTask:
    """Not through `using`, which would refuse it if its queue or its backend has left the settings since."""
    run_after = call["run_after"] and datetime.fromisoformat(call["run_after"])
    chosen = {
        "priority": priority,
        "backend": call["backend"],
        "queue_name": call["queue_name"],
        "run_after": run_after,
    }
    copy = object.__new__(type(task))
    for each in fields(task):
        object.__setattr__(copy, each.name, chosen.get(each.name, getattr(task, each.name)))
    return copy


def as_json(value: Any) -> Any:
    """What Django promises of arguments and return values: that they have been through JSON."""
    return json.loads(json.dumps(normalize_json(value)))


def path_of(task: AnyTask) -> str:
    return f"{task.func.__module__}:{task.func.__qualname__}"


def task_at(path: str) -> AnyTask:
    module, _, name = path.partition(":")
    found: object = import_module(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, Task):
        raise InvalidTask(f"{module}.{name} is not a task.")
    return found


@cache
def job_name(path: str) -> str:
    """Python allows longer names than a job may have, and other letters."""
    name = PREFIX + path.replace(":", ".")
    plain = re.sub(r"[^\w:.]", "_", name, flags=re.ASCII)
    if plain == name and len(name) <= _MAX_NAME:
        return name
    return f"{plain[: _MAX_NAME - 9]}-{hashlib.blake2b(path.encode(), digest_size=4).hexdigest()}"


@cache
def _positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
