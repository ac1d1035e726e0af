"""Placing a run's steps on an axis that shows both 2 ms and 30 days, and a gather's parts in a bar."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import accumulate, pairwise

from taskflow.history import Run
from taskflow.ledger.tables import CANCELLED, DONE, FAILED, QUEUED, RUNNING, SKIPPED, SUSPENDED
from taskflow.operations.step_history import Step

#: Widths and places are in per cent of the axis.
LEAST_WIDTH = 0.8
LEAST_SHARE = 2
_PART_ORDER = (FAILED, CANCELLED, DONE, SKIPPED, RUNNING, SUSPENDED, QUEUED)
_MILLISECOND = timedelta(milliseconds=1)


@dataclass(frozen=True)
class Bar:
    step: Step
    end: datetime
    #: The state whose colour it has.
    tone: str
    left: float
    width: float
    #: What is still to come of an open wait.
    ahead: float


@dataclass(frozen=True)
class Timeline:
    bars: list[Bar]
    start: datetime
    end: datetime


def timeline(run: Run, steps: Sequence[Step], now: datetime) -> Timeline:
    """There must be a step. One that never finished ends with its run."""
    spans = []
    for step in steps:
        end = max(step.started_at, step.finished_at or run.finished_at or now)
        waits_until = None if step.finished_at or run.finished_at else step.until
        spans.append((step.started_at, end, max(end, waits_until or end)))
    place = _places(each for span in spans for each in span)
    bars = []
    for step, (start, end, until) in zip(steps, spans, strict=True):
        width = max(place[end] - place[start], LEAST_WIDTH)
        left = min(place[start], 100 - width)
        bars.append(Bar(step, end, _tone(run, step), left, width, max(place[until] - left - width, 0)))
    return Timeline(bars, min(place), max(place))


def shares(parts: Mapping[str, int]) -> list[tuple[str, float, float]]:
    """Each state's place and width in a gather's bar. One failure among 100,000 parts is wide enough to press."""
    states = [state for state in _PART_ORDER if parts.get(state)]
    spare, total = 100 - LEAST_SHARE * len(states), sum(parts.values())
    widths = [LEAST_SHARE + spare * parts[state] / total for state in states]
    return list(zip(states, accumulate(widths, initial=0.0), widths, strict=False))


def _places(instants: Iterable[datetime]) -> dict[datetime, float]:
    """The stretch between two neighbours is as wide as its logarithm, which keeps order and overlaps true."""
    ordered = sorted(set(instants))
    stretches = (math.log1p((later - earlier) / _MILLISECOND) for earlier, later in pairwise(ordered))
    offsets = list(accumulate(stretches, initial=0.0))
    return {instant: 100 * offset / (offsets[-1] or 1) for instant, offset in zip(ordered, offsets, strict=True)}


def _tone(run: Run, step: Step) -> str:
    if step.cancelled or step.failed or (step.to_blame and run.state == FAILED):
        return CANCELLED if step.cancelled else FAILED
    if step.finished_at:
        return SKIPPED if step.timed_out else DONE
    return run.state if run.finished_at else SUSPENDED
