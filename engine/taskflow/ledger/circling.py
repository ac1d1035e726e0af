"""Going round the lines of a job that has fair turns and no limit, for a claim that takes its runs from there."""

from itertools import chain, zip_longest
from math import ceil
from typing import Any

from sqlalchemy import ColumnElement, Integer, Select, SmallInteger, Text, bindparam, literal_column, select
from sqlalchemy.orm import Session

from taskflow.database.for_each import ForEach
from taskflow.ledger.claiming import as_if_claimed
from taskflow.ledger.claims import Claim
from taskflow.ledger.lines import IN_LINE_ORDER, in_line, line_after, line_name
from taskflow.ledger.tables import runs
from taskflow.ledger.watermarks import watermarks

_GATE, _PRIORITY = bindparam("at_gate", type_=Text), bindparam("of_priority", type_=SmallInteger)


class Circle:
    def __init__(self, job: str, shape: str) -> None:
        self._job, self._shape = job, shape
        self._served_last = ""
        self._fronts = ForEach(_front, line=Text())

    def lock_next(self, db: Session, gate: str, queue: str, priority: int, most: int) -> list[Claim]:
        """What their claims would be, in the order of their turns."""
        given = {"name": self._job, "at_gate": gate, "of_priority": priority, **watermarks([self._job])}
        lines = [*db.connection().scalars(_LINES, given | {"after": self._served_last, "most": most})]
        if len(lines) < most and self._served_last:
            lines += db.connection().scalars(_LINES, given | {"after": "", "most": most - len(lines)})
        by_line: dict[str, list[Claim]] = {line: [] for line in lines if line.endswith(f" {queue}")}
        keys, depth = [{"line": line} for line in by_line], ceil(most / (len(by_line) or 1))
        for row in self._fronts.rows(db, keys, **given, shape=self._shape, most=depth):
            by_line[row[-1]].append(Claim._make(row[:-1]))
        return list(filter(None, chain(*zip_longest(*by_line.values()))))[:most]

    def note_served(self, last: Claim) -> None:
        self._served_last = line_name(last)


def _front(line: ColumnElement[str]) -> Select[*tuple[Any, ...]]:
    # A suspect needs a process of its own, and an entry's run that takes turns needs the lock of its gate.
    ordinary = (runs.c.priority == _PRIORITY, ~runs.c.suspect, ~runs.c.in_turn)
    first = select(runs.c.id).where(in_line(_GATE, line), *ordinary).order_by(*IN_LINE_ORDER).limit(bindparam("most"))
    return as_if_claimed(first).add_columns(line.label("its_line")).with_for_update(skip_locked=True)


def _lines() -> Select[str]:
    """With one step through the index for each."""
    one, first = literal_column("1", Integer), line_after(bindparam("after", type_=Text), _GATE, _PRIORITY)
    found = select(first.label("line"), one.label("number")).cte("found", recursive=True)
    more = found.c.line.is_not(None) & (found.c.number < bindparam("most"))
    found = found.union_all(select(line_after(found.c.line, _GATE, _PRIORITY), found.c.number + one).where(more))
    return select(found.c.line).where(found.c.line.is_not(None)).order_by(found.c.number)


_LINES = _lines()
