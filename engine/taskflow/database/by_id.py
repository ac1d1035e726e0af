"""One statement for many rows, with other values for each.

A join with those values would leave it to the planner whether the rows are found by their ids, and under stale
statistics it reads the whole table. So the statement names the ids, and each row looks its values up.
"""

import json
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

from sqlalchemy import ColumnElement, Dialect, Text, TypeDecorator, bindparam
from sqlalchemy.types import TypeEngine

from taskflow.database.schema import among, array_text, as_a_list, spelled

_Column = tuple[Sequence[int], Sequence[Any]]


class _Values(TypeDecorator[_Column]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: _Column | None, dialect: Dialect) -> str:
        ids, values = value or ((), ())
        if dialect.name != "postgresql":
            return json.dumps(dict(zip(ids, values, strict=True)))
        return array_text(() if values.count(None) == len(values) else values)  # beyond its end, it gives NULL


class ById:
    """`found` is true of the rows whose ids are given. For those, `self[name]` is the value that was given."""

    def __init__(self, id_: ColumnElement[int], **columns: TypeEngine[Any]) -> None:
        self.found = among(id_, "ids")
        self._values = {}
        for name, kind in columns.items():
            # `width_bucket` bisects the ids. As a subquery, each array is parsed once for all rows.
            of_the_row = f"((SELECT CAST({{0}} AS {kind}[])))[width_bucket({{1}}, (SELECT CAST({{2}} AS BIGINT[])))]"
            look_up = spelled(kind, on_postgresql=of_the_row, on_sqlite="json_extract({0}, '$.' || {1})")
            self._values[name] = look_up(bindparam(name, type_=_Values()), id_, as_a_list("ids"))

    def __getitem__(self, name: str) -> ColumnElement[Any]:
        return self._values[name]

    def parameters(self, rows: Iterable[tuple[Any, ...]]) -> dict[str, Any]:
        """Each has an id, and a value for each column. Of two with one id, the higher in the first column counts."""
        ids, *columns = zip(*sorted(rows, key=itemgetter(0, 1)), strict=True)
        return {"ids": ids} | {name: (ids, values) for name, values in zip(self._values, columns, strict=True)}
