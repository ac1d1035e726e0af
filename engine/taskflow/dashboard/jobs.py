"""The list of jobs, and a page of charts for each."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from flask import Blueprint, request

from taskflow import clock
from taskflow.base.errors import BadInput, NotFound
from taskflow.dashboard.charts import job_charts
from taskflow.dashboard.pages import render
from taskflow.database import reading
from taskflow.jobs.definition import known_jobs, public_jobs
from taskflow.ledger.backlog import any_run
from taskflow.ledger.tables import runs
from taskflow.ledger.tallies import ALL_TIME, DAY, HOUR, MINUTE, SIX_HOURS, read_tallies
from taskflow.monitoring.job_figures import Figures, figures_by_job, figures_over_time

blueprint = Blueprint("jobs", __name__)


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
    busy_first = sorted(jobs.items(), key=lambda each: (not each[1].outcomes, each[0].casefold()))
    return _render("taskflow/jobs.html", chosen, jobs=busy_first)


@blueprint.get("/jobs/job")
def show() -> str:
    """The name is in the query, since an entry's may hold slashes."""
    name, chosen = _job_named(request.args.get("name", "")), _period()
    whole, stretches = figures_over_time(name, clock.now(), PERIODS[chosen].width)
    charts = job_charts(whole, list(stretches.values()), PERIODS[chosen].stretch)
    about = {"name": name, "job": known_jobs().get(name), "as_table": request.args.get("view") == "table"}
    return _render("taskflow/job.html", chosen, whole=whole, stretches=stretches, charts=charts, **about)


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
