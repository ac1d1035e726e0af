from datetime import timedelta

from flask import Blueprint, request
from werkzeug import Response

from taskflow import clock
from taskflow.dashboard.forms import back
from taskflow.dashboard.pages import render
from taskflow.database import reading, transaction
from taskflow.hosting import settings
from taskflow.ledger.leases import BEAT, WORKER, live_processes
from taskflow.ledger.limit_runs import paused_limits
from taskflow.ledger.pauses import MAINTENANCE, all_pauses, clear_pause, queue_pause, set_pause
from taskflow.monitoring import METRICS_CONTENT_TYPE
from taskflow.monitoring.findings import current_findings
from taskflow.monitoring.metrics import exposition
from taskflow.monitoring.summaries import queue_statuses, recent_activity
from taskflow.schedule import operations
from taskflow.schedule.decisions import SCHEDULE_PAUSE

blueprint = Blueprint("overview", __name__)
_CHARTS = {"hour": (timedelta(minutes=2), 30), "day": (timedelta(hours=1), 24)}


@blueprint.get("")
def index() -> str:
    period = "day" if request.args.get("period") == "day" else "hour"
    width, buckets = _CHARTS[period]
    findings = current_findings()
    with reading() as db:
        pauses = all_pauses(db)
        return render(
            "taskflow/overview.html",
            findings=findings,
            found={each.key for each in findings},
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
