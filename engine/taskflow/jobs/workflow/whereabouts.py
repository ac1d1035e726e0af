"""Which steps a timeout has cut short. Only the attempt's message says so: a record would change the next pass."""

import re
from ast import literal_eval
from collections.abc import Iterable

_NAME = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_OPENING = "It was in the step"
_MOST = 20


def naming(steps: Iterable[str]) -> str | None:
    names = sorted(steps)[:_MOST]
    return f"{_OPENING}{'s' * (len(names) > 1)} {', '.join(map(repr, names))}." if names else None


def named_in(reason: str) -> list[str]:
    try:
        return [literal_eval(each) for each in _NAME.findall(reason.partition(_OPENING)[2])]
    except (SyntaxError, ValueError):  # masking has cut through an escape
        return []
