"""The list of jobs, and a page of charts for each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count

from flask import Blueprint, request

from taskflow import clock
from taskflow.base.errors import BadInput, NotFound
from taskflow.base.plurals import plural
from taskflow.dashboard.pages import render
from taskflow.dashboard.wording import duration, percent
from taskflow.database import reading
from taskflow.jobs.definition import known_jobs, public_jobs
from taskflow.ledger.backlog import any_run
from taskflow.ledger.endings import OUTCOMES
from taskflow.ledger.tables import DONE, FAILED, runs
from taskflow.ledger.tallies import ALL_TIME, DAY, HOUR, MINUTE, SIX_HOURS, read_tallies
from taskflow.monitoring.job_figures import Figures, Lengths, figures_by_job, figures_over_time
from taskflow.operations.job_options import admission_in_words

blueprint = Blueprint("jobs", __name__)
#: By the name of its class in the style sheet, a value for each stretch.
Series = Mapping[str, Sequence[float | None]]
#: Round tops for an axis of seconds, each with a round half. Above them come whole days.
_LENGTHS = (
    *(0.002, 0.004, 0.01, 0.02, 0.04, 0.06, 0.1, 0.2, 0.4, 0.6, 1, 2, 4, 6, 10, 20, 40, 60),
    *(60 * each for each in (2, 4, 6, 10, 20, 40, 60, 120, 240, 360, 720, 1440)),
)
_NONE_TRIED = "No run was done or failed."


@dataclass(frozen=True)
class Period:
    words: str
    #: Of each stretch, in seconds and in words.
    width: int
    stretch: str
    #: Which starts the time axis names, and how.
    is_marked: Callable[[datetime], bool]
    mark: str


PERIODS = {
    "hour": Period("hour", MINUTE, "minute", lambda start: start.minute % 15 == 0, "%H:%M"),
    "day": Period("24 hours", HOUR, "hour", lambda start: start.hour % 6 == 0, "%H:%M"),
    "week": Period("7 days", SIX_HOURS, "6 hours", lambda start: start.hour == 0, "%a"),
    "month": Period("30 days", DAY, "day", lambda start: start.weekday() == 0, "%d %b"),
}


@blueprint.get("/jobs")
def index() -> str:
    chosen = _period()
    jobs = {name: Figures() for name in public_jobs()} | figures_by_job(clock.now(), PERIODS[chosen].width)
    return _render("taskflow/jobs.html", chosen, jobs=sorted(jobs.items(), key=lambda each: _worst_first(*each)))


@blueprint.get("/jobs/job")
def show() -> str:
    """The name is in the query, since an entry's may hold slashes."""
    name, chosen = _job_named(request.args.get("name", "")), _period()
    whole, stretches = figures_over_time(name, clock.now(), PERIODS[chosen].width)
    charts = _charts(whole, list(stretches.values()), PERIODS[chosen].stretch)
    job, as_table = known_jobs().get(name), request.args.get("view") == "table"
    about = {"name": name, "job": job, "options": admission_in_words(job) if job else {}, "as_table": as_table}
    return _render("taskflow/job.html", chosen, whole=whole, stretches=stretches, charts=charts, **about)


def _worst_first(name: str, figures: Figures) -> tuple[int, int, bool, str]:
    return -figures.outcomes[FAILED], -figures.failed_attempts, not figures, name.casefold()


def _render(template: str, chosen: str, **context: object) -> str:
    return render(template, periods=PERIODS, chosen=chosen, period=PERIODS[chosen], **context)


def _period() -> str:
    if (chosen := request.args.get("period", "").strip().lower() or "day") not in PERIODS:
        raise BadInput(f"The period must be one of {', '.join(PERIODS)}.")
    return chosen


def _job_named(typed: str) -> str:
    """A job that only the workers know, or that is gone from the code, has a page as well."""
    name = typed.strip()
    if name in known_jobs():
        return name
    if name:
        with reading() as db:
            has_runs = any_run(db, runs.c.job == name) or any_run(db, runs.c.schedule == name)
        if has_runs or read_tallies(ALL_TIME, job=name):
            return name
    if alike := [each for each in known_jobs() if each.lower() == name.lower()]:
        return alike[0]
    raise NotFound(f"No job is named {name[:200]!r}.")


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
    """`charts.html` draws it in percent, so that no text or line is stretched."""

    heading: str
    #: The whole period in words, and then each stretch.
    summary: str
    tips: list[str]
    scale: Scale
    bars: Series = field(default_factory=dict)
    lines: Series = field(default_factory=dict)
    legend: Mapping[str, str] = field(default_factory=dict)


def _charts(whole: Figures, stretches: Sequence[Figures], stretch: str) -> list[Chart]:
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
        of_runs = f"{percent(of.failure_rate)}: {failed:,} of {plural(tried, 'run')}." if tried else _NONE_TRIED
        if not of.failed_attempts:
            return of_runs
        attempts = plural(of.outcomes[DONE] + of.failed_attempts, "attempt")
        return f"{of_runs} {percent(of.attempt_failure_rate)}: {of.failed_attempts:,} of {attempts}."

    lines = {
        "attempts": [each.attempt_failure_rate for each in stretches],
        FAILED: [each.failure_rate for each in stretches],
    }
    scale = Scale(_round_up(max(map(_peak, lines.values())) * 100) / 100, percent)
    legend = {FAILED: "Runs that failed for good", "attempts": "Attempts that failed"}
    return Chart("Failure rate", words(whole), list(map(words, stretches)), scale, lines=lines, legend=legend)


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
