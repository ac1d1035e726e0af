"""A job's arguments: checked against its signature, and carried as JSON."""

import hashlib
import inspect
import re
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core.core_schema import ErrorType

from taskflow.base.annotations import annotations_of, resolved, signature_of
from taskflow.base.calling import innermost, must_be_awaited
from taskflow.base.errors import BadInput, Permanent
from taskflow.base.stored_values import as_json
from taskflow.jobs.values.codec import Codec, UnknownClass, Unstorable, first_problem, only
from taskflow.jobs.values.models import model_in
from taskflow.jobs.values.ordered_sets import in_stored_order
from taskflow.jobs.values.returned import ValueType, returned_by
from taskflow.jobs.values.validators import RefusedByValidator

_OF_A_WORKFLOW = {"current_run", "current_async_run"}
_SUPPLIED = "If a decorator supplies one, give its wrapper a `__signature__` without it."
#: The errors that only other annotations can explain. The rest may come of the time, or of what a validator looks up.
_OF_THE_TYPES = {each for each in get_args(ErrorType) if not each.endswith(("_past", "_future"))} - {
    "value_error",
    "assertion_error",
}


class BadArguments(BadInput, TypeError):
    """The arguments do not fit the job's signature, or cannot be stored."""


class Misfit(BadArguments):
    """Stored arguments do not fit the signature, so they were stored by other code."""


class Signature:
    def __init__(self, job: str, function: Callable[..., Any]) -> None:
        self.job = job
        self._function = function
        self.innermost = innermost(function)
        self._signature = signature_of(function)
        self.parameters = self._signature.parameters
        self.may_return = self._signature.return_annotation not in (None, "None")
        self._positional = [name for name, each in self.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        self._required = {name for name, each in self.parameters.items() if each.default is each.empty}
        for each in self.parameters.values():
            if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                raise BadInput(f"Job {job} must take its arguments by name, which `{each}` does not.")
        if self.parameters and _takes_no_names(function):
            raise BadInput(f"Job {job} is given its arguments by name, so its decorator's wrapper must take **kwargs.")
        must_be_awaited(function)

    @cached_property
    def types(self) -> dict[str, Any]:
        """Resolved at first use, when the names that the annotations mention have all been defined."""
        declared = {
            name: each.annotation for name, each in self.parameters.items() if each.annotation is not each.empty
        }
        declared = annotations_of(self.innermost) | declared  # a decorator's `__signature__` may have none
        namespace = getattr(self.innermost, "__globals__", {})
        return {name: resolved(declared.get(name, Any), namespace) for name in self.parameters}

    @cached_property
    def shape(self) -> str:
        """The same in all code that takes the same arguments."""
        text = f"{sorted(self._required)} {self._codec.shape.spelled()}"
        return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=6).hexdigest()

    @cached_property
    def result(self) -> ValueType:
        return returned_by(self._function)

    def blame_its_decorator(self, function: Callable[..., Any], error: TypeError) -> None:
        """Raises if the call failed since a decorator did not pass the arguments on."""
        misfit = re.search("got (multiple values for|an unexpected keyword argument)", str(error))
        reached = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        if (
            misfit
            and hasattr(function, "__wrapped__")
            and getattr(innermost(function), "__code__", None) not in reached
        ):
            raise Permanent(f"Its decorator must pass on its arguments by name: {error}. {_SUPPLIED}") from error

    def check(self) -> None:
        """Raise now if no arguments could ever be stored for this signature."""
        self.dump({})

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Name each argument. Defaults are left out, so that the code which runs the job supplies them."""
        named = {**dict(zip(self._positional, args, strict=False)), **kwargs}
        if len(named) == len(args) + len(kwargs) and self._required <= named.keys() <= self.parameters.keys():
            return named  # the usual call, for which `inspect` is slow
        try:
            self._signature.bind_partial(*args, **kwargs)  # first, since a misspelt name also looks missing
            return dict(self._signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            advice = f" {_SUPPLIED}" if hasattr(self._function, "__wrapped__") and "missing" in str(error) else ""
            raise BadArguments(f"{self.job}: {error}.{advice}") from None

    def with_defaults(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: arguments.get(name, each.default) for name, each in self.parameters.items()}

    def dump(self, arguments: Mapping[str, Any]) -> str:
        """Refuse whatever would not reach the job exactly as it was given."""
        try:
            return self._codec.dump(arguments)
        except ValidationError as error:
            raise self._about_a_row(arguments) or self._explain(error) from None
        except Unstorable as error:
            raise self._about_a_row(arguments) or BadArguments(f"{self.job}: an argument {error}.") from None

    def load(self, stored: str) -> dict[str, Any]:
        return self._load(stored, self._required)

    def load_some(self, stored: str, names: Collection[str]) -> dict[str, Any]:
        """At least these, even if the others do not fit."""
        try:
            return self.load(stored)
        except BadArguments:
            if (fewer := only(stored, names)) is None:
                raise
            return self._load(fewer, self._required.intersection(names))

    def _load(self, stored: str, required: set[str]) -> dict[str, Any]:
        try:
            arguments = self._codec.load_whole(stored)
        except RefusedByValidator as error:
            raise BadArguments(f"{self.job}: {error}.") from None
        except ValidationError as error:
            is_misfit = all(each["type"] in _OF_THE_TYPES for each in error.errors())
            raise self._explain(error, Misfit if is_misfit else BadArguments) from None
        except UnknownClass as error:
            raise Misfit(f"{self.job}: {error}.") from None
        if missing := required - arguments.keys():
            raise Misfit(f"{self.job}: missing a required argument: {min(missing)!r}.")
        return in_stored_order(arguments, as_json(stored)) if self._may_replay_sets else arguments

    def convert(self, typed: Mapping[str, Any]) -> dict[str, Any]:
        """Turn values typed on a command line into the parameters' types."""
        try:
            return self.bind((), self._codec.adapter.validate_python(dict(typed), by_name=True))
        except ValidationError as error:
            raise self._explain(error) from None

    def from_json(self, text: str) -> dict[str, Any]:
        """Likewise for a request's JSON. It raises Pydantic's own error, which names each argument that is wrong."""
        return dict(self._codec.adapter.validate_json(text, by_alias=True, by_name=True))

    @cached_property
    def _may_replay_sets(self) -> bool:
        """Only a workflow needs a set to iterate alike in each attempt. Other jobs get Python's own class."""
        code = getattr(self.innermost, "__code__", None)
        return self._codec.holds_sets and code is not None and not _OF_A_WORKFLOW.isdisjoint(code.co_names)

    @cached_property
    def _codec(self) -> Codec:
        try:
            return Codec(self.types)
        except Unstorable as error:
            raise self._about_a_row(self.types) or BadArguments(f"{self.job}: a parameter {error}.") from None

    def _about_a_row(self, by_parameter: Mapping[str, Any]) -> BadArguments | None:
        for name, given in by_parameter.items():
            if model := model_in(given):
                return BadArguments(
                    f"{self.job}: {name} takes no {model}, since the row may have changed by the time the job runs. "
                    "Pass its primary key, and load it in the job."
                )
        return None

    def _explain(self, error: ValidationError, kind: type[BadArguments] = BadArguments) -> BadArguments:
        problem = error.errors()[0]
        if problem["type"] == "extra_forbidden" and len(problem["loc"]) == 1:
            return kind(f"{self.job} takes no argument named {problem['loc'][0]}.")
        return kind(f"{self.job}: {first_problem(error)}.")


def _takes_no_names(function: Callable[..., Any]) -> bool:
    """Whether it is a wrapper like `def wrapper(*args)`."""
    if not inspect.isfunction(function):
        return False
    own = signature_of(function, follow_wrapped=False).parameters.values()
    return {each.kind for each in own} == {inspect.Parameter.VAR_POSITIONAL}
