"""What a job's charts show. `charts.html` draws them in percent, so that no text or line is stretched."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from taskflow.base.plurals import plural
from taskflow.dashboard.wording import duration, percent
from taskflow.ledger.endings import OUTCOMES
from taskflow.ledger.tables import DONE, FAILED
from taskflow.monitoring.job_figures import Figures, Lengths

#: By the name of its class in the style sheet, a value for each stretch.
Series = Mapping[str, Sequence[float | None]]
#: Round tops for an axis of seconds, each with a round half. Above them come whole days.
_LENGTHS = (
    *(0.002, 0.004, 0.01, 0.02, 0.04, 0.06, 0.1, 0.2, 0.4, 0.6, 1, 2, 4, 6, 10, 20, 40, 60),
    *(60 * each for each in (2, 4, 6, 10, 20, 40, 60, 120, 240, 360, 720, 1440)),
)
_NONE_TRIED = "No run was done or failed."


@dataclass(frozen=True)
class Scale:
    """A vertical axis from 0."""

    top: float
    words: Callable[[float], str]

    @property
    def ticks(self) -> list[float]:
        return [0, self.top / 2, self.top]

    def share(self, value: float) -> float:
        """Of the chart's height, in percent."""
        return round(100 * value / self.top, 2)


@dataclass(frozen=True)
class Chart:
    heading: str
    #: The whole period in words, and then each stretch.
    summary: str
    tips: list[str]
    scale: Scale
    bars: Series = field(default_factory=dict)
    lines: Series = field(default_factory=dict)
    legend: Mapping[str, str] = field(default_factory=dict)


def job_charts(whole: Figures, stretches: Sequence[Figures], stretch: str) -> list[Chart]:
    return [
        _throughput(whole, stretches, stretch),
        _failure_rate(whole, stretches),
        _lengths("Wait", whole.wait, [each.wait for each in stretches]),
        _lengths("Run time", whole.run, [each.run for each in stretches]),
    ]


def _throughput(whole: Figures, stretches: Sequence[Figures], stretch: str) -> Chart:
    def words(of: Figures) -> str:
        counts = ", ".join(f"{of.outcomes[state]:,} {state}" for state in OUTCOMES if of.outcomes[state])
        return f"{counts or 'No runs'}."

    scale = Scale(_round_up(_peak(each.outcomes.total() for each in stretches)), "{:,.0f}".format)
    bars = {state: [each.outcomes[state] for each in stretches] for state in OUTCOMES if whole.outcomes[state]}
    tips, legend = list(map(words, stretches)), {state: state.capitalize() for state in bars}
    return Chart(f"Runs per {stretch}", words(whole), tips, scale, bars=bars, legend=legend)


def _failure_rate(whole: Figures, stretches: Sequence[Figures]) -> Chart:
    def words(of: Figures) -> str:
        failed, tried = of.outcomes[FAILED], of.outcomes[DONE] + of.outcomes[FAILED]
        return f"{percent(of.failure_rate)}: {failed:,} of {plural(tried, 'run')}." if tried else _NONE_TRIED

    rates = [each.failure_rate for each in stretches]
    scale = Scale(_round_up(_peak(rates) * 100) / 100, percent)
    return Chart("Failure rate", words(whole), list(map(words, stretches)), scale, lines={FAILED: rates})


def _lengths(heading: str, whole: Lengths, stretches: Sequence[Lengths]) -> Chart:
    def words(of: Lengths) -> str:
        median, slow = duration(of.percentile(50)), duration(of.percentile(95))
        return f"Median {median}, 95th percentile {slow}." if of.runs else _NONE_TRIED

    lines = {name: [each.percentile(rank) for each in stretches] for name, rank in (("slow", 95), ("median", 50))}
    peak = _peak(lines["slow"])
    scale = Scale(next((each for each in _LENGTHS if each >= peak), _round_up(peak / 86400) * 86400), duration)
    legend = {"median": "Median", "slow": "95th percentile"}
    return Chart(heading, words(whole), list(map(words, stretches)), scale, lines=lines, legend=legend)


def _peak(values: Iterable[float | None]) -> float:
    return max(filter(None, values), default=0)


def _round_up(peak: float) -> int:
    """To a round number with a whole half."""
    tops: Iterable[int] = (step * 10**decade for decade in count() for step in (2, 4, 6, 8, 10))
    return next(each for each in tops if each >= peak)
