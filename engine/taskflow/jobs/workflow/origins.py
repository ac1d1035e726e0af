"""What a step's record was made for, by which a later pass knows whether that record is its step's."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

from taskflow.hosting.keys import unseal

#: By `argument.attribute`: its fingerprint before the step, and its pickled value after it, or None if it was deleted.
Changes = dict[str, tuple[str | None, str | None]]


class Origin(NamedTuple):
    """Stored as a list, in this order. Records from 0.2.0 have only the first three."""

    #: The function whose code named the step.
    module: str
    function: str
    #: In a record from 0.2.0, a digest of the text of its call.
    call: str | None = None
    #: What it calls, and a fingerprint of each argument that is data.
    callee: str | None = None
    arguments: Mapping[str, str] | None = None
    #: The name of the step whose function reached it.
    inside: str | None = None
    #: The fingerprints of its objects' attributes, and what it has done to those.
    state: Mapping[str, str] | None = None
    changes: Changes | None = None

    @classmethod
    def of(cls, sealed: str) -> Self:
        return cls(*json.loads(unseal(sealed)))

    @property
    def calls(self) -> set[object]:
        """Each way in which it knows its call."""
        by_arguments = (
            self.callee
            and self.arguments is not None
            and (self.callee, *sorted({**self.arguments, **(self.state or {})}.items()))
        )
        return set(filter(None, [self.call, by_arguments]))

    def makes_the_call_of(self, other: "Origin") -> bool:
        return not self.calls.isdisjoint(other.calls)

    def other_argument(self, recorded: "Origin") -> str | None:
        """The name of one that differs. Another callee, or another parameter, is a deploy's change to the same step."""
        if self.callee != recorded.callee or not (self.arguments and recorded.arguments):
            return None
        differing = (name for name, mine in self.arguments.items() if recorded.arguments.get(name, mine) != mine)
        changed = {path.partition(".")[0] for path in recorded.changes or ()}  # which may be a shared one
        return next((name for name in differing if name not in changed), None)


def digest_of_call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """As 0.2.0 made it, to compare with its records."""
    name = getattr(function.func if isinstance(function, partial) else function, "__qualname__", "<unnamed>")
    with suppress(Exception):  # a `repr` may raise anything
        if not name.endswith(">"):  # all lambdas have one name
            return hashlib.sha256(ascii((name, (args, kwargs))).encode()).hexdigest()[:32]
    return None
