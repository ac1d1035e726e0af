"""Going round the lines of a job that has fair turns and no limit, for a claim that takes its runs from there."""

from collections.abc import Callable
from itertools import chain, zip_longest
from math import ceil
from typing import Any

from sqlalchemy import (
    ColumnElement,
    FromClause,
    Integer,
    Select,
    SmallInteger,
    Text,
    bindparam,
    case,
    literal_column,
    select,
)
from sqlalchemy.orm import Session

from taskflow.database.for_each import ForEach
from taskflow.ledger.claiming import as_if_claimed
from taskflow.ledger.claims import Claim
from taskflow.ledger.lines import (
    IN_LINE_ORDER,
    NO_LINE,
    any_due_outside_the_lines_of,
    in_line,
    in_lines_of,
    line_after,
    line_name,
    queue_of,
)
from taskflow.ledger.tables import runs

_GATE, _PRIORITY = bindparam("at_gate", type_=Text), bindparam("of_priority", type_=SmallInteger)


class Circle:
    def __init__(self, job: str, shape: str, serves: Callable[[str], bool]) -> None:
        self._job, self._shape, self._serves = job, shape, serves
        self._served_last = ""
        self._fronts = ForEach(_front, line=Text())

    def lock_next(self, db: Session, gate: str, queue: str, priority: int, most: int) -> list[Claim]:
        """What their claims would be, in the order of their turns.

        It passes no run that needs admission, which rests while this finds any. So it stops before such a run's line.
        """
        given = {"at_gate": gate, "in_queue": queue, "of_priority": priority}
        given |= in_lines_of(self._job, self._shape, [queue])
        lines = [*db.connection().scalars(_LINES, given | {"after": self._served_last, "most": most})]
        if len(lines) < most and self._served_last:
            lines += db.connection().scalars(_LINES, given | {"after": "", "most": most - len(lines)})
        queues = {line: queue_of(line) for line in lines}
        if "" in queues or any(map(self._serves, set(queues.values()) - {queue})):
            return []
        by_line: dict[str, list[Claim]] = {line: [] for line in lines if queues[line] == queue}
        keys, depth = [{"line": line} for line in by_line], ceil(most / (len(by_line) or 1))
        for row in self._fronts.rows(db, keys, **given, most=depth):
            by_line[row[-1]].append(Claim._make(row[:-1]))
        return list(filter(None, chain(*zip_longest(*by_line.values()))))[:most]

    def note_served(self, last: Claim) -> None:
        self._served_last = line_name(last)


def _is_ordinary(run: FromClause) -> ColumnElement[bool]:
    """A suspect needs a process of its own, and an entry's run that takes turns needs the lock of its gate."""
    return (run.c.priority == _PRIORITY) & ~run.c.suspect & ~run.c.in_turn


def _needs_admission(run: FromClause) -> ColumnElement[bool]:
    return (run.c.queue == bindparam("in_queue", type_=Text)) & ~_is_ordinary(run)


def _front(line: ColumnElement[str]) -> Select[*tuple[Any, ...]]:
    ordinary = select(runs.c.id).where(in_line(_GATE, line), _is_ordinary(runs))
    first = ordinary.order_by(*IN_LINE_ORDER).limit(bindparam("most"))
    return as_if_claimed(first).add_columns(line.label("its_line")).with_for_update(skip_locked=True)


def _lines() -> Select[str]:
    """With one step through the index for each. An empty name ends them, and stands for a run that needs admission."""
    one, following = literal_column("1", Integer), line_after(bindparam("after", type_=Text), _GATE, _needs_admission)
    first = case((any_due_outside_the_lines_of(_GATE), NO_LINE), else_=following)
    found = select(first.label("line"), one.label("number")).cte("found", recursive=True)
    more = (found.c.line != NO_LINE) & (found.c.number < bindparam("most"))
    step = select(line_after(found.c.line, _GATE, _needs_admission), found.c.number + one)
    found = found.union_all(step.where(more))
    return select(found.c.line).where(found.c.line.is_not(None)).order_by(found.c.number)


_LINES = _lines()
