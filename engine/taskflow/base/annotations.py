"""Reading annotations, which may name what exists only for the type checker. Such a part stands for plain JSON."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Literal, get_args, get_origin, get_type_hints

from pydantic_core import core_schema

if sys.version_info >= (3, 14):  # where reading an annotation evaluates it
    from annotationlib import Format, get_annotations

    def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)

    def annotations_of(owner: Any) -> dict[str, Any]:
        return get_annotations(owner, format=Format.FORWARDREF)

else:
    signature_of, annotations_of = inspect.signature, inspect.get_annotations


class _Absorbing(type):
    """So that `np.ndarray`, `Page[int]` and `Gt(0)` can be evaluated without `np`, `Page` or `Gt`."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, _item: object) -> Any:
        return cls

    def __call__(cls, *_args: object, **_kwargs: object) -> Any:
        return cls


class Unresolved(metaclass=_Absorbing):
    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Callable[[Any], Any]) -> Any:
        return core_schema.any_schema() if source is cls else handler(source)  # which it follows in an `Annotated`


def resolved(annotation: Any, namespace: dict[str, Any]) -> Any:
    """With `Unresolved` for each name that is missing, or for the whole if that does not help."""
    holder, missing = SimpleNamespace(__annotations__={"it": annotation}), dict[str, Any]()
    while True:
        try:
            found = get_type_hints(holder, namespace, missing, include_extras=True)["it"]
        except NameError as error:
            if not error.name or error.name in missing:
                return Unresolved
            missing[error.name] = Unresolved
        except (AttributeError, TypeError, SyntaxError):  # a submodule, a class that only stubs make generic, or prose
            return Unresolved
        else:
            literals = (each for each in _parts(found) if get_origin(each) is Literal)
            return Unresolved if missing and any(Unresolved in get_args(each) for each in literals) else found


def field_types(kind: type) -> dict[str, Any]:
    """Of a dataclass, a TypedDict or a named tuple."""
    found: dict[str, Any] = {}
    for each in reversed(kind.__mro__):
        nested = {name: value for name, value in vars(each).items() if isinstance(value, type)}
        namespace = nested | getattr(sys.modules.get(each.__module__), "__dict__", {})
        found |= {name: resolved(declared, namespace) for name, declared in annotations_of(each).items()}
    return found


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for each in get_args(annotation):
        yield from _parts(each)
