from flask import render_template, request, url_for
from werkzeug import Response

from api.ops.access import back, ops_blueprint
from shared import clock
from shared.database import reading
from shared.queue.history import RunFilter, list_runs
from shared.queue.switches import switched_on
from shared.schedule import operations
from shared.schedule.catalogue import find_entry
from shared.schedule.decisions import SCHEDULE_PAUSE
from shared.schedule.why import why

blueprint = ops_blueprint("schedule")
PAGE = 25
TIMELINE = 30


@blueprint.get("/schedule")
def index() -> str:
    start = max(request.args.get("start", 0, type=int), 0)
    found = operations.list_entries(only=slice(start, start + PAGE + 1), containing=request.args.get("q", "").strip())
    with reading() as db:
        return render_template(
            "ops/schedule.html",
            entries=[(each, list_runs(db, RunFilter(schedule=each.name), limit=TIMELINE)) for each in found[:PAGE]],
            paused=SCHEDULE_PAUSE in switched_on(db),
            more=len(found) > PAGE and url_for(".index", q=request.args.get("q"), start=start + PAGE),
        )


@blueprint.get("/schedule/entry")
def show() -> str:
    with reading() as db:
        entry = operations.describe(find_entry(db, request.args.get("name", "")), switched_on(db), clock.now())
        runs = list_runs(db, RunFilter(schedule=entry.name), limit=TIMELINE)
    at = request.args.get("at", "").strip()
    answer = why(entry.name, clock.parse_instant(at) if at else None)
    return render_template("ops/entry.html", entry=entry, runs=runs, answer=answer)


@blueprint.post("/schedule/pause")
def pause() -> Response:
    name = request.form.get("name")
    operations.pause(name)
    return back(f"{name or 'The schedule'} is paused.")


@blueprint.post("/schedule/continue")
def resume() -> Response:
    name = request.form.get("name")
    if operations.resume(name):
        return back(f"{name or 'The schedule'} continues.")
    return back("It had no pause of its own. If the whole schedule is paused, continue that.", "bad")


@blueprint.post("/schedule/trigger")
def trigger() -> Response:
    return back(f"Queued run {operations.trigger(request.form['name'])}.")


@blueprint.post("/schedule/backfill")
def backfill() -> Response:
    start, end = (clock.parse_instant(request.form[name]) for name in ("from", "to"))
    return back(f"Queued {len(operations.backfill(request.form['name'], start, end)):,} slots that had no run.")
