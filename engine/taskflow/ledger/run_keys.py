"""A run's `keys`: what groups it with other runs, for the policies that have no column of their own."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from sqlalchemy import ColumnElement, func, literal

_LIMIT = "limit:"


class Keys(NamedTuple):
    #: Its value of `fair_key`.
    fair: str | None = None
    #: The shared limits that it counts against, each with its key. That is empty if the limit is for all.
    limits: tuple[tuple[str, str], ...] = ()
    #: Once its batch has been split, the first run of its half.
    half: str | None = None

    def text(self) -> str | None:
        named: Iterable[tuple[str, str | None]] = (("fair", self.fair), ("half", self.half))
        words = [f"{name}={key}" for name, key in named if key]
        return " ".join([*words, *(f"{_LIMIT}{name}={key}" for name, key in self.limits)]) or None


@lru_cache(10_000)
def keys_in(text: str | None) -> Keys:
    pairs = [word.partition("=")[::2] for word in (text or "").split()]
    limits = tuple((name.removeprefix(_LIMIT), key) for name, key in pairs if name.startswith(_LIMIT))
    return Keys(dict(pairs).get("fair"), limits, dict(pairs).get("half"))


def is_under(
    text: ColumnElement[str], limit: ColumnElement[str], key: ColumnElement[str] | str = ""
) -> ColumnElement[bool]:
    """The same in SQL. With no key, it is true for any. Not LIKE, in which a name's `_` would match anything."""
    words = literal(" ") + func.coalesce(text, "")
    return func.replace(words, literal(f" {_LIMIT}") + limit + "=" + key, "") != words
