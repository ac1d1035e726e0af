"""A job whose function takes a list, of which each run gives one item and gets one result."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, reduce
from operator import or_
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from taskflow.base.errors import BadInput
from taskflow.jobs.arguments import Signature
from taskflow.jobs.values.returned import ValueType, return_annotation, value_type

_LISTS = (list, Sequence, Collection, Iterable)


class ItemSignature(Signature):
    """That of one run."""

    def __init__(self, job: str, function: Callable[..., Any]) -> None:
        super().__init__(job, function)
        if len(self.parameters) != 1:
            raise BadInput(f"Job {job} has a batch, so it takes one parameter: the list of its items.")
        [self.parameter] = self.parameters
        self._required = {self.parameter}

    @cached_property
    def types(self) -> dict[str, Any]:
        whole = super().types[self.parameter]
        if whole is not Any and (get_origin(whole) or whole) not in _LISTS:
            raise BadInput(f"Job {self.job} has a batch, so {self.parameter} is a list, as in list[int].")
        return {self.parameter: _item_of(whole)}

    @cached_property
    def result(self) -> ValueType:
        lists = [each for each in _members(return_annotation(self._function)) if each not in (None, NoneType)]
        results = [each for it in lists for each in _members(_item_of(it)) if not _is_an_exception(each)]
        return value_type(reduce(or_, results) if results and Any not in results else Any)


def _item_of(annotation: Any) -> Any:
    return next(iter(get_args(annotation)), Any)


def _members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _is_an_exception(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseException)
