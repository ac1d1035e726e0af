"""One query for each of many keys, in one trip."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sqlalchemy import JSON, Row, Select, Text, bindparam, cast, column, func, select, true
from sqlalchemy.orm import Session
from sqlalchemy.types import TypeEngine

Query = Callable[..., Select[*tuple[Any, ...]]]


def for_all(query: Query, **key: TypeEngine[Any]) -> Select[*tuple[Any, ...]]:
    """On PostgreSQL. `query` is given an expression for each part of the key, and `keys` is bound as JSON.

    If it locks, it must not say `of=`, which SQLAlchemy 2.0 cannot compile inside a LATERAL.
    """
    listed = func.json_to_recordset(cast(bindparam("keys", "[]", type_=Text), JSON))
    keys = listed.table_valued(*(column(name, kind) for name, kind in key.items())).render_derived(with_types=True)
    found = query(**{name: keys.c[name] for name in key}).lateral()
    return select(found).join_from(keys, found, true())


def for_one(query: Query, **key: TypeEngine[Any]) -> Select[*tuple[Any, ...]]:
    """The same for one key, whose parts are bound by name."""
    return query(**{name: bindparam(name, None, type_=kind) for name, kind in key.items()})


def as_keys(keys: Sequence[Mapping[str, Any]]) -> str:
    return json.dumps(keys, default=str)


class ForEach:
    def __init__(self, query: Query, **key: TypeEngine[Any]) -> None:
        self._for_all, self._for_one = for_all(query, **key), for_one(query, **key)

    def rows(self, db: Session, keys: Sequence[Mapping[str, Any]], **parameters: Any) -> list[Row[*tuple[Any, ...]]]:
        connection = db.connection()
        if keys and connection.dialect.name == "postgresql":
            return list(connection.execute(self._for_all, {"keys": as_keys(keys), **parameters}).all())
        # SQLite has no LATERAL, and no trips to save.
        return [row for key in keys for row in connection.execute(self._for_one, {**key, **parameters})]
