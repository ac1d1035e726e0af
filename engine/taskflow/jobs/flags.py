"""A job as a command: flags made from its typed parameters."""

import inspect
import json
import shlex
from collections.abc import Mapping, Sequence
from datetime import datetime
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, is_typeddict

import click
from pydantic import BaseModel, TypeAdapter, ValidationError

from taskflow.base.annotations import Unresolved
from taskflow.base.errors import BadInput
from taskflow.base.nesting import TOO_DEEP
from taskflow.clock import parse_instant
from taskflow.jobs.definition import Job, find_job


def parameters_of(job: Job[...]) -> list[click.Parameter]:
    """Required parameters are positional, the others are flags. All yield text, or None when left out."""
    made: list[click.Parameter] = []
    for name, parameter in job.signature.parameters.items():
        flag = name.replace("_", "-")
        kind = _plain(_annotation(job, name))
        note = f"[default: {parameter.default}]"
        if parameter.default is inspect.Parameter.empty:
            made.append(click.Argument([name]))
        elif kind is bool:
            made.append(click.Option([f"--{flag}/--no-{flag}", name], default=None, help=note))
        else:
            metavar = "JSON" if kind is Unresolved else getattr(kind, "__name__", "value").upper()
            made.append(click.Option([f"--{flag}", name], metavar=metavar, help=note))
    return made


def arguments_from(job: Job[...], typed: Mapping[str, Any]) -> dict[str, Any]:
    """Convert what was typed for each parameter. Lists and mappings are typed as JSON."""
    names = {name.lower(): name for name in job.signature.parameters}
    values = {}
    for typed_name, text in typed.items():
        name = names.get(typed_name.lower().replace("-", "_"), typed_name)
        if text is not None:
            values[name] = _read(job, name, text) if isinstance(text, str) else text
    return job.signature.convert(values)


def parse_flags(job: Job[...], words: Sequence[str]) -> dict[str, Any]:
    command = click.Command(job.name, params=parameters_of(job), add_help_option=False)
    try:
        return arguments_from(job, command.make_context(job.name, list(words)).params)
    except click.UsageError as error:
        raise BadInput(f"{job.name}: {error.format_message()}") from None


def parse_command(line: str, job: Job[...] | None = None) -> tuple[Job[...], dict[str, Any]]:
    """Read a line such as `tasks:remind --hours 4`. Given the job that it starts with, that is not looked up."""
    try:
        name, *words = shlex.split(line) or [""]
    except ValueError as error:
        raise BadInput(f"{line!r} is not a command line: {str(error).lower()}.") from None
    job = job or find_job(name)
    return job, parse_flags(job, words)


def _read(job: Job[...], name: str, text: str) -> Any:
    annotation = _annotation(job, name)
    kind = _plain(annotation)
    if kind is Literal:
        return {str(choice).lower(): choice for choice in _choices(annotation)}.get(text.strip().lower(), text)
    if kind in (int, float, bool) and job.signature.types[name] is Any:
        try:
            return TypeAdapter(kind).validate_python(text)
        except ValidationError:
            raise BadInput(f"{job.name}: {name} must be of the type {kind.__name__}, like its default.") from None
    if kind is datetime:
        return parse_instant(text)
    if kind is Unresolved or _is_structured(kind):
        try:
            return json.loads(text)
        except RecursionError:
            raise BadInput(f"{job.name}: {name} {TOO_DEEP}.") from None
        except ValueError:
            if kind is Unresolved:  # a text needs no quotes
                return text
            raise BadInput(f"{job.name}: {name} must be JSON, such as [1, 2].") from None
    return text


def _annotation(job: Job[...], name: str) -> Any:
    """A parameter with no annotation is typed like its default."""
    annotation = job.signature.types.get(name, str)
    default = job.signature.parameters[name].default if annotation is Any else None
    return type(default) if isinstance(default, int | float | list | dict) else annotation


def _choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for each in get_args(annotation) for choice in _choices(each)]


def _is_structured(kind: Any) -> bool:
    if not isinstance(kind, type) or issubclass(kind, str | bytes):
        return False
    containers = (Sequence, Mapping, set, frozenset, BaseModel)
    return issubclass(kind, containers) or is_typeddict(kind) or hasattr(kind, "__dataclass_fields__")


def _plain(annotation: Any) -> Any:
    """`Annotated[list[int] | None, ...]` is a `list`, as far as typing it goes."""
    origin = get_origin(annotation)
    if origin in (Annotated, Union, UnionType):
        return _plain(next(each for each in get_args(annotation) if each is not NoneType))
    return origin or annotation
