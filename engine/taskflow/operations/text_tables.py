"""Plain tables, which read the same on a terminal, in a pipe and in a run's stored output."""

import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

from taskflow.clock import iso
from taskflow.hosting.logs import printable


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """One line for each row, however long, with no styles."""
    # Every worker imports this module, and few ever draw a table.
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(Text(name)) for name in header), box=box.ASCII, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(cell(value)) for value in row))
    lines = Console(width=sys.maxsize, height=1).render_lines(table, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        return ", ".join(map(cell, value))
    if isinstance(value, datetime):
        return iso(value)
    return "" if value is None else printable(str(value))
