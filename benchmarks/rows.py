"""The shape of a result, and how it is judged and printed."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


class Median(float):
    """It remembers how far apart its samples were."""

    spread: str

    def __new__(cls, samples: Sequence[float]) -> "Median":
        median = super().__new__(cls, statistics.median(samples))
        median.spread = f"{(max(samples) - min(samples)) / median:.0%}" if len(samples) > 1 and median else ""
        return median


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    beside: str
    result: str
    target: str
    met: bool | None
    aim: str = ""
    spread: str = ""


def spreads(*medians: Median) -> str:
    return "; ".join(each.spread for each in medians if each.spread)


def compare_rates(
    work: str, ours: Median, peer: str, theirs: Median, target: float | None = None, aim: float | None = None
) -> Row:
    """The target and the aim are the least that ours may be, as multiples of theirs."""
    ratio = ours / theirs
    figures = f"{ours:,.0f}/s", f"{peer}: {theirs:,.0f}/s", f"{ratio:.2f}×"
    met = None if target is None else ratio >= target
    return Row(work, *figures, _times(target), met, _times(aim), spreads(ours, theirs))


def compare_times(
    work: str, ours: Median, peer: str, theirs: Median, target: float | None, aim: float | None = None, unit: str = "s"
) -> Row:
    """The target and the aim are the most that ours may be, as multiples of theirs."""
    ratio = ours / theirs
    figures = f"{ours:.2f} {unit}", f"{peer}: {theirs:.2f} {unit}", f"{ratio:.2f}× its time"
    return Row(
        work, *figures, _times(target), None if target is None else ratio <= target, _times(aim), spreads(ours, theirs)
    )


def table(rows: Iterable[Row]) -> str:
    lines = [("Work", "TaskFlow", "Beside", "Spread", "Result", "Target", "Aim", "Met"), ("---",) * 8]
    for row in rows:
        met = {True: "yes", False: "**no**", None: ""}[row.met]
        lines.append((row.work, row.ours, row.beside, row.spread, row.result, row.target, row.aim, met))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _times(multiple: float | None) -> str:
    return "" if multiple is None else f"{multiple:g}×"
