"""What a workflow's source says of its steps."""

import ast
import inspect
import re
import sys
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import NamedTuple

_NAMING_METHODS = {"step", "commit", "cursor", "gather", "call", "undo"}


class NamedStep(NamedTuple):
    #: The names that it can have, as from `run.step(f"row-{id}", …)`.
    pattern: re.Pattern[str]
    #: The expression after the name, which for a step is its function.
    function: str | None
    #: Whether its name is only a variable, and so may be any.
    is_variable: bool


def named_steps(module: str, function: str) -> list[NamedStep]:
    return _named_in(loaded, function) if (loaded := sys.modules.get(module)) else []


@cache
def _named_in(module: ModuleType, function: str) -> list[NamedStep]:
    try:
        scopes: list[ast.AST] = [ast.parse(inspect.getsource(module))]
    except (OSError, TypeError, SyntaxError):
        return []
    for name in (each for each in function.split(".") if not each.startswith("<")):
        scopes = [node for scope in scopes for node in ast.walk(scope) if getattr(node, "name", None) == name]
    return [each for scope in scopes for each in _named_under(scope)]


def _named_under(scope: ast.AST) -> Iterator[NamedStep]:
    for node in ast.walk(scope):
        match node:
            case ast.Call(func=ast.Attribute(attr=method), args=[name, *rest]) if method in _NAMING_METHODS:
                pieces = name.values if isinstance(name, ast.JoinedStr) else [name]
                texts = [str(each.value) if isinstance(each, ast.Constant) else None for each in pieces]
                pattern = re.compile("".join(".*" if text is None else re.escape(text) for text in texts))
                yield NamedStep(pattern, ast.unparse(rest[0]) if rest else None, not any(texts))
