"""The exact form of a value that JSON would change.

Loading a pickle runs code, so each is signed with a key that serves nothing else. Encryption alone would not do: a job
may print any text, which is then sealed too.
"""

import base64
import dataclasses
import hmac
import io
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel

from taskflow.base import errors
from taskflow.hosting.keys import Undecryptable, subkey, subkeys
from taskflow.jobs.values.lossless import Unstorable
from taskflow.jobs.values.shapes import is_left

MAX_BYTES = 4_000_000
_PURPOSE = "pickles"
#: As pickle's `reducer_override`.
Reducer = Callable[[Any], Any]
Named = TypeVar("Named", bound=Callable[..., Any])
_by_name: dict[str, Any] = {}


def named_in_pickles(it: Named) -> Named:
    """Stored pickles find it by its name alone, so it may move to another module, but must keep that name."""
    _by_name[it.__qualname__] = it
    return it


def signed(data: bytes) -> str:
    return base64.b64encode(hmac.digest(subkey(_PURPOSE), data, "sha256") + data).decode()


def verified(text: str) -> bytes:
    both = base64.b64decode(text)
    signature, data = both[:32], both[32:]
    if not any(hmac.compare_digest(signature, hmac.digest(key, data, "sha256")) for key in subkeys(_PURPOSE)):
        raise Undecryptable
    return data


def pickled(value: Any, reducer: Reducer = lambda _: NotImplemented) -> bytes:
    """Only if it loads again."""
    file = _Bounded()
    try:
        pickler = _Pickler(file, reducer)
        pickler.dump(value)
        if pickler.given:  # as a second pickle, which earlier releases do not read
            pickler.dump(list(pickler.given))
        _Unpickler(io.BytesIO(file.getvalue())).load()
    except Unstorable:
        raise
    except Exception as error:
        raise Unstorable(f"cannot be kept exactly, as JSON or pickled ({type(error).__name__})") from None
    return file.getvalue()


def unpickled(data: bytes) -> Any:
    try:
        unpickler = _Unpickler(file := io.BytesIO(data))
        value = unpickler.load()
        for kind, name in unpickler.load() if file.tell() < len(data) else ():
            if name not in _declared(kind):
                raise Unstorable(f"has the field {name}, which {kind.__name__} lacks")
        return value
    except Unstorable:
        raise
    except Exception as error:
        raise Unstorable(f"no longer fits the code ({type(error).__name__}: {error})") from None


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_BYTES:
            raise Unstorable(f"exceeds {MAX_BYTES:,} bytes. Pass an id instead")
        return super().write(data)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """The engine's own are found by name, wherever they were then."""
        ours = module.startswith("taskflow.") and (_by_name.get(name) or getattr(errors, name, None))
        return ours or super().find_class(module, name)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, reducer: Reducer) -> None:
        super().__init__(file, protocol=5)
        self._reducer = reducer
        #: Each class with each field of it that code which reads this must have.
        self.given: dict[tuple[type, str], None] = {}

    def reducer_override(self, value: Any) -> Any:
        if (reduced := self._reducer(value)) is not NotImplemented:
            return reduced
        kind = type(value)
        # A copy would be another sentinel, close the original's file, or be a row with no session.
        if kind is object or hasattr(kind, "__del__") or hasattr(kind, "_sa_class_manager"):
            raise Unstorable(f"holds a {kind.__name__}, which cannot be copied. Return its id or its data")
        for name in _declared(kind):
            if (
                (kind, name) not in self.given
                and hasattr(value, name)
                and not is_left(value, name, getattr(value, name))
            ):
                self.given[kind, name] = None
        if issubclass(kind, BaseModel):
            return _model, (kind, value.__getstate__())
        if dataclasses.is_dataclass(kind):
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(kind)}
            return _dataclass, (kind, getattr(value, "__dict__", {}) | fields)
        return NotImplemented


def _declared(kind: type) -> list[str]:
    if issubclass(kind, BaseModel):
        return list(kind.model_fields)
    return [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []


@named_in_pickles
def _dataclass(kind: Any, attributes: dict[str, Any]) -> Any:
    """Pickle by itself would not notice a field that a deploy has added."""
    made = object.__new__(kind)
    for field in (each for each in dataclasses.fields(kind) if each.name not in attributes):
        if field.default is field.default_factory is dataclasses.MISSING:
            raise _lacks(kind, field.name)
        attributes[field.name] = field.default_factory() if callable(field.default_factory) else field.default
    for name, value in attributes.items():
        object.__setattr__(made, name, value)  # it may be frozen
    return made


@named_in_pickles
def _model(kind: type[BaseModel], state: dict[str, Any]) -> BaseModel:
    made, values = object.__new__(kind), state["__dict__"]
    for name, field in kind.model_fields.items():
        if name not in values:
            if field.is_required():
                raise _lacks(kind, name)
            values[name] = field.get_default(call_default_factory=True, validated_data=values)
    made.__setstate__(state)
    return made


def _lacks(kind: type, field: str) -> Unstorable:
    return Unstorable(f"lacks the field {field}, which {kind.__name__} now requires")
