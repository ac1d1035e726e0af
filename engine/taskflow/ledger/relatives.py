"""The runs that a value may have passed through on its way to a run: the tree of its parents, parts and hooks.

A tree can have a million runs, so only a bounded number are read, those most likely to be quoted first.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import ColumnElement, Integer, Row, Select, func, select
from sqlalchemy.orm import Session

from taskflow.database.for_each import ForEach
from taskflow.database.schema import Id, among
from taskflow.ledger.tables import FAILED, ended_as, runs
from taskflow.ledger.workflow_tables import Kind, steps

#: In each direction. A job that dispatches itself makes a line with no end.
MAX_GENERATIONS = 60
#: The trees of one page share this many runs, but each gets the least number.
MAX_RUNS, LEAST_RUNS = 1000, 40
#: So many children of a run are read even when its tree has had its share, if that run is shown or above one that is.
LEAST_CHILDREN = 5
MAX_FAILURES = 5000


def by_index(
    rows: Select[*tuple[Any, ...]], link: ColumnElement[int], to: ColumnElement[int]
) -> Select[*tuple[Any, ...]]:
    """Those with this link, for a query with a limit.

    Where one workflow has most rows, PostgreSQL answers an equality by scanning the table in the hope of an early
    match. A range has an order, which only the index gives.
    """
    return rows.where(link.between(to, to)).order_by(link)


_below = runs.alias("below")
_NODES = select(
    runs.c.id,
    func.coalesce(runs.c.hook_of, runs.c.parent_id).label("above"),
    *(
        by_index(select(_below.c.id), link, runs.c.id).limit(1).scalar_subquery().label(name)
        for name, link in (("a_child", _below.c.parent_id), ("a_hook", _below.c.hook_of))
    ),
)
Node = Row[*tuple[Any, ...]]


@dataclass
class Tree:
    #: The runs that were asked for, those that they quote, and all above them.
    near: list[int] = field(default_factory=list)
    others: list[int] = field(default_factory=list)


def trees_of(db: Session, quoting: Mapping[int, Collection[int]]) -> list[Tree]:
    """The trees of these runs, each of which is given with the ids that its error names."""
    nodes = _with_those_above(db, {*quoting, *(each for quoted in quoting.values() for each in quoted)})
    roots: dict[int, int] = {}
    for run_id in sorted(nodes):  # a run is younger than the one above it, which may have been pruned
        above = nodes[run_id].above
        roots[run_id] = roots.get(above, above or run_id)
    trees = {roots[run_id]: Tree() for run_id in quoting if run_id in roots}
    level = [node for run_id, node in nodes.items() if roots[run_id] in trees]
    for node in level:
        trees[roots[node.id]].near.append(node.id)
    room = dict.fromkeys(trees, max(MAX_RUNS // (len(trees) or 1), LEAST_RUNS))
    for generation in range(MAX_GENERATIONS):
        parents: dict[int, list[Node]] = defaultdict(list)
        for node in (each for each in level if each.a_child or each.a_hook):
            if not generation or len(parents[roots[node.id]]) < room[roots[node.id]]:
                parents[roots[node.id]].append(node)
        # Half of the room is kept for the next generation.
        least = 1 if generation else LEAST_CHILDREN
        shares = {node: max(room[root] // 2 // len(own), least) for root, own in parents.items() for node in own}
        parent_of = _children(db, shares)
        level = _read(db, parent_of.keys() - roots.keys())
        for node in level:
            root = roots[node.id] = roots[parent_of[node.id]]
            trees[root].others.append(node.id)
            room[root] -= 1
        if not level:
            break
    return list(trees.values())


def _with_those_above(db: Session, ids: set[int]) -> dict[int, Node]:
    nodes: dict[int, Node] = {}
    for _ in range(MAX_GENERATIONS):
        level = _read(db, ids)
        nodes |= {node.id: node for node in level}
        ids = {node.above for node in level if node.above and node.above not in nodes}
    return nodes


def _read(db: Session, ids: Iterable[int]) -> list[Node]:
    listed = list(ids)
    return list(db.execute(_NODES.where(among(runs.c.id, "ids", listed)).order_by(runs.c.id))) if listed else []


def _children(db: Session, shares: Mapping[Node, int]) -> dict[int, int]:
    """With their parents. Of a run with more than its share, also some that failed, and each gather's first part."""
    keys = {node: {"parent": node.id, "most": most} for node, most in shares.items()}
    found = _CHILDREN.rows(db, [key for node, key in keys.items() if node.a_child])
    counts = Counter(row.parent_id for row in found)
    crowded = [key for key in keys.values() if counts[key["parent"]] == key["most"]]
    found += _HOOKS.rows(db, [key for node, key in keys.items() if node.a_hook])
    found += _FAILED_CHILDREN.rows(db, crowded) + _FIRST_PARTS.rows(db, crowded)
    return {child: parent for child, parent in found if child}


def _linked_by(link: ColumnElement[int]) -> ForEach:
    def some(parent: ColumnElement[int], most: ColumnElement[int]) -> Select[*tuple[Any, ...]]:
        return by_index(select(runs.c.id, link), link, parent).limit(most)

    return ForEach(some, parent=Id, most=Integer())


def _failed_children(parent: ColumnElement[int], most: ColumnElement[int]) -> Select[*tuple[Any, ...]]:
    """Among the first failures since the parent began, since no index finds them among its million parts."""
    began = select(_below.c.created_at).where(_below.c.id == parent).correlate_except(_below).scalar_subquery()
    since = select(runs.c.id, runs.c.parent_id).where(ended_as(FAILED), runs.c.finished_at >= began)
    first = since.order_by(runs.c.finished_at).limit(MAX_FAILURES).correlate_except(runs).subquery()
    return select(first).where(first.c.parent_id == parent).limit(most)


def _first_parts(parent: ColumnElement[int], most: ColumnElement[int]) -> Select[*tuple[Any, ...]]:
    first = by_index(select(runs.c.id), runs.c.step_id, steps.c.id).order_by(runs.c.id).limit(1)
    gathers = (steps.c.run_id == parent) & (steps.c.kind == Kind.GATHER)
    return select(first.scalar_subquery().label("id"), steps.c.run_id).where(gathers).limit(most)


_CHILDREN, _HOOKS = _linked_by(runs.c.parent_id), _linked_by(runs.c.hook_of)
_FAILED_CHILDREN, _FIRST_PARTS = (ForEach(each, parent=Id, most=Integer()) for each in (_failed_children, _first_parts))
