import re
from typing import Any

from flask import Blueprint, url_for
from werkzeug import Response

from taskflow.base import options
from taskflow.base.plurals import plural
from taskflow.dashboard.confirming import Question, confirmed
from taskflow.dashboard.forms import about_field, back, page_cursor, posted
from taskflow.dashboard.pages import render
from taskflow.dashboard.run_search import Search
from taskflow.dashboard.timeline import timeline
from taskflow.database import reading, transaction
from taskflow.database.schema import read_clock
from taskflow.history import Run, attempts_of, get_run, list_runs, runs_caused_by
from taskflow.jobs.definition import known_jobs
from taskflow.jobs.workflow.step import step_name
from taskflow.jobs.workflow.whereabouts import named_in
from taskflow.ledger.run_filter import KINDS
from taskflow.ledger.signals import deliver_signal, open_waits
from taskflow.ledger.tables import QUEUED, STATES, Cause
from taskflow.monitoring.blocked_keys import waiting_behind
from taskflow.monitoring.summaries import failure_groups
from taskflow.operations import control, step_control
from taskflow.operations.run_values import brief_arguments, masked_arguments, masked_result
from taskflow.operations.step_history import gather_of, signals_of, steps_of
from taskflow.schedule.catalogue import zone_of

blueprint = Blueprint("runs", __name__)
failures = Blueprint("failures", __name__)
PAGE, GROUPS = 50, 100
STEPS, ATTEMPTS, SIGNALS = 100, 20, 20
#: A page shows this much of a run's arguments or result.
MAX_SHOWN = 20_000


@blueprint.get("/runs")
def index() -> str:
    with reading() as db:
        search = Search(db)
        runs = [] if search.problems else list_runs(db, search.filter, limit=PAGE + 1, before=page_cursor())
        gather, arguments = gather_of(db, search.filter.step_id), brief_arguments(db, runs)
    following: dict[str, Any] = search.typed
    return render(
        "taskflow/runs.html",
        runs=runs[:PAGE],
        arguments=arguments,
        search=search,
        gather=gather,
        more=len(runs) > PAGE and url_for(".index", **following, before=runs[PAGE - 1].id),
        states=STATES,
        kinds=KINDS,
        jobs=sorted(known_jobs()),
    )


@failures.get("/failures", endpoint="index")
def grouped_failures() -> str:
    with reading() as db:
        groups, others = failure_groups(db, limit=GROUPS)
    return render("taskflow/failures.html", groups=groups, others=others)


@blueprint.get("/runs/<int(max=999999999999999999):id>")
def show(id: int) -> str:
    with reading() as db:
        run = get_run(db, id)
        steps = steps_of(db, id, limit=STEPS + 1, before=page_cursor("steps_before"))
        attempts = attempts_of(db, run, limit=ATTEMPTS + 1, before=page_cursor("attempts_before"))
        children = runs_caused_by(db, id, limit=PAGE + 1, before=page_cursor("children_before"))
        now = read_clock(db)
        return render(
            "taskflow/run.html",
            run=run,
            delayed=run.state == QUEUED and run.run_at > now,
            behind=waiting_behind(db, run),
            arguments=masked_arguments(db, run),
            result=masked_result(db, run),
            max_shown=MAX_SHOWN,
            gather=gather_of(db, run.step_id),
            zone=run.schedule and zone_of(db, run.schedule),
            line=steps and timeline(run, steps[-STEPS:], now),
            cut_short=named_in(run.reason or "") if run.cause == Cause.TIMEOUT else [],
            earlier_steps=len(steps) > STEPS and url_for(".show", id=id, steps_before=steps[1].id),
            signals=signals_of(db, id, limit=SIGNALS),
            awaited=next(iter(open_waits(db, id)), None),
            suspected=_suspected_rename(run),
            attempts=attempts[-ATTEMPTS:],
            earlier_attempts=len(attempts) > ATTEMPTS and url_for(".show", id=id, attempts_before=attempts[1].attempt),
            children=children[:PAGE],
            childrens_arguments=brief_arguments(db, children),
            more_children=len(children) > PAGE
            and url_for(".show", id=id, children_before=children[PAGE - 1].id, _anchor="children"),
        )


@blueprint.post("/runs/<int(max=999999999999999999):id>/signal")
def signal(id: int) -> Response:
    name, value = posted("name", options.signal_name), posted("value", step_control.signal_value)
    with about_field("value"):
        receipt = deliver_signal(id, name, value)
    return back(step_control.after_signal(id, name, receipt))


@blueprint.post("/runs/<int(max=999999999999999999):id>/retry-from")
def retry_from(id: int) -> Response:
    name = posted("step", step_name)

    def ask() -> Question:
        with about_field("step"), transaction() as db:
            steps = step_control.steps_from(db, id, name)
        shown = {f"{place}. {each.kind.capitalize()}": each.name for place, each in enumerate(steps[:STEPS], 1)}
        return Question(
            f"Retry run {id} from {name!r}?",
            button=f"Run {plural(len(steps), 'step')} again",
            counted=[each.id for each in steps],
            consequence="These steps are forgotten, with their parts and signals, and their effects happen again.",
            facts=shown | ({"And": f"{len(steps) - STEPS:,} more"} if len(steps) > STEPS else {}),
        )

    previewed = confirmed(ask)
    with transaction() as db:
        control.retry_from(db, id, name, previewed=previewed)
    return back(f"Retried run {id} from {name!r}.")


@blueprint.post("/runs/<int(max=999999999999999999):id>/rename-step")
def rename_step(id: int) -> Response:
    old, new = posted("old", step_name), posted("new", step_name)
    with transaction() as db:
        step_control.rename_step(db, id, old, new)
    return back(f"Renamed the step {old!r} to {new!r}.")


@blueprint.post("/runs/<int(max=999999999999999999):id>/forget-step")
def forget_step(id: int) -> Response:
    name = posted("name", step_name)
    with about_field("name"), transaction() as db:
        step_control.forget_step(db, id, name)
    return back(f"Forgot the step {name!r}.")


def _suspected_rename(run: Run) -> dict[str, str]:
    """The two names in its reason, to fill the forms with. If they are not plain to read, the operator types them."""
    found = re.match(r"The new step '(?P<new>[^'\\]+)' may be the recorded step '(?P<old>[^'\\]+)'", run.reason or "")
    return found.groupdict() if found else {"old": "", "new": ""}
