from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from flask import Blueprint, request
from sqlalchemy.orm import Session
from werkzeug import Response

from taskflow import clock
from taskflow.dashboard.forms import back
from taskflow.dashboard.pages import render
from taskflow.database import reading, transaction
from taskflow.history import RunFilter, list_runs
from taskflow.hosting import settings
from taskflow.ledger.leases import BEAT, WORKER, live_processes
from taskflow.ledger.limit_runs import paused_limits
from taskflow.ledger.pauses import MAINTENANCE, all_pauses, clear_pause, queue_pause, set_pause
from taskflow.ledger.tables import FAILED, SUSPENDED
from taskflow.monitoring import METRICS_CONTENT_TYPE
from taskflow.monitoring.findings import current_findings
from taskflow.monitoring.metrics import exposition
from taskflow.monitoring.summaries import queue_statuses, recent_activity
from taskflow.schedule import operations
from taskflow.schedule.decisions import SCHEDULE_PAUSE

blueprint = Blueprint("overview", __name__)
_CHARTS = {"hour": (timedelta(minutes=2), 30), "day": (timedelta(hours=1), 24)}
#: The runs that wait for a person. Each list is read only while there is one of its findings.
_STOPPED = {
    "Held runs": ({"held", "renamed"}, {"state": SUSPENDED, "kind": "held"}),
    "Undos that failed": ({"undo"}, {"state": FAILED, "kind": "undo"}),
    "Undos that wait": ({"undo"}, {"state": SUSPENDED, "kind": "undo"}),
}
LISTED = 5


@blueprint.get("")
def index() -> str:
    period = "day" if request.args.get("period") == "day" else "hour"
    width, buckets = _CHARTS[period]
    findings = current_findings()
    found = {each.key for each in findings}
    with reading() as db:
        pauses = all_pauses(db)
        return render(
            "taskflow/overview.html",
            findings=findings,
            found=found,
            stopped=list(_stopped(db, found)),
            needs_workers=settings().queue_connection != "sync",
            maintenance=pauses.get(MAINTENANCE),
            schedule_paused=pauses.get(SCHEDULE_PAUSE),
            paused_limits=paused_limits(db),
            queues=queue_statuses(db),
            activity=recent_activity(db, width=width, buckets=buckets),
            now=clock.now(),
            period=period,
            width=width,
            processes=live_processes(db, WORKER) + live_processes(db, BEAT),
        )


def _stopped(db: Session, found: set[str]) -> Iterator[dict[str, Any]]:
    for heading, (keys, only) in _STOPPED.items():
        if keys & found:
            chosen = RunFilter(state=only["state"], kind=only["kind"])
            yield {"heading": heading, "only": only, "runs": list_runs(db, chosen, limit=LISTED)}


@blueprint.post("/queues/<any(pause, resume):action>")
def pause_or_resume_queue(action: str) -> Response:
    queue = request.form["queue"]
    with transaction() as db:
        (set_pause if action == "pause" else clear_pause)(db, queue_pause(queue))
    return back(f"The queue {queue} is {action}d.")


@blueprint.post("/up")
def up() -> Response:
    operations.up()
    return back("Maintenance mode is off.")


@blueprint.get("/metrics")
def metrics() -> Response:
    return Response(exposition(), content_type=METRICS_CONTENT_TYPE)
