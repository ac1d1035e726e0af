"""The schedule's pages. An entry's times are shown, and read, in its own zone."""

from datetime import datetime
from functools import partial

from flask import Blueprint, request, url_for
from sqlalchemy.orm import Session
from werkzeug import Response

from taskflow import clock
from taskflow.base.plurals import plural
from taskflow.dashboard.confirming import Question, confirmed
from taskflow.dashboard.forms import BadField, about_field, asked, back, optional_time, posted
from taskflow.dashboard.pages import render
from taskflow.database import reading
from taskflow.database.schema import read_clock
from taskflow.ledger.pauses import all_pauses
from taskflow.schedule import backfilling, operations
from taskflow.schedule.catalogue import RemovedEntry, find_entry, zone_of
from taskflow.schedule.decisions import SCHEDULE_PAUSE
from taskflow.schedule.entry import Entry
from taskflow.schedule.pausing import after_pause, after_resume
from taskflow.schedule.spelling import local, read_span
from taskflow.schedule.why import past_slots, place, why, why_as_typed

blueprint = Blueprint("schedule", __name__)
PAGE = 25
TIMELINE = 30


@blueprint.get("/schedule")
def index() -> str:
    start = max(request.args.get("start", 0, type=int), 0)
    found = operations.list_entries(only=slice(start, start + PAGE + 1), containing=request.args.get("q", "").strip())
    with reading() as db:
        return render(
            "taskflow/schedule.html",
            entries=[(each, past_slots(db, each.name, limit=TIMELINE)) for each in found[:PAGE]],
            all_paused=SCHEDULE_PAUSE in all_pauses(db),
            shown_at=read_clock(db),
            more=len(found) > PAGE and url_for(".index", q=request.args.get("q"), start=start + PAGE),
        )


@blueprint.get("/schedule/entry")
def show() -> str:
    with reading() as db:
        try:
            entry = find_entry(db, request.args.get("name", ""))
        except RemovedEntry as removed:
            name = removed.name
            return render("taskflow/removed_entry.html", name=name, zone=zone_of(db, name), **_history(db, name))
        pauses, history = all_pauses(db), _history(db, entry.name)
        backfills, shown_at = backfilling.live_backfills(db, entry), read_clock(db)
    is_asked = request.args.get("at", "").strip()
    return render(
        "taskflow/entry.html",
        entry=operations.describe(entry, pauses, clock.now()),
        all_paused=SCHEDULE_PAUSE in pauses,
        answer=asked("at", partial(why_as_typed, entry)) if is_asked else why(entry.name),
        backfills=backfills,
        shown_at=shown_at,
        **history,
    )


def _history(db: Session, name: str) -> dict[str, object]:
    runs = past_slots(db, name, limit=TIMELINE + 1, before=asked("before", clock.parse_instant))
    last = place(runs[TIMELINE - 1]) if len(runs) > TIMELINE else None
    return {"runs": runs[:TIMELINE], "more": last and url_for(".show", name=name, before=last.isoformat())}


@blueprint.post("/schedule/pause")
def pause() -> Response:
    name = request.form.get("name")
    return back(after_pause(name, changed=operations.pause(name)))


@blueprint.post("/schedule/continue")
def resume() -> Response:
    name = request.form.get("name")
    return back(after_resume(name, changed=operations.resume(name)))


@blueprint.post("/schedule/trigger")
def trigger() -> Response:
    run_id = operations.trigger(request.form["name"], unless_since=posted("shown_at", optional_time))
    return back(f"Queued run {run_id}.")


@blueprint.post("/schedule/backfill")
def backfill() -> Response:
    with reading() as db:
        entry = find_entry(db, request.form["name"])
    (start, _), (_, end) = (posted(field, partial(read_span, zone=entry.timing.zone)) for field in ("from", "to"))
    if end < start:
        raise BadField("to", "A backfill cannot end before it starts.")
    with about_field("from"):
        slots = backfilling.slots_to_backfill(entry.name, start, end)
    count = len(slots)
    if count > backfilling.BIG_BACKFILL or "confirmed" in request.form:
        # Up to the last slot that was counted, since an end in the future would by now take in more.
        count, last = confirmed(lambda: _ask_to_backfill(entry, slots))
        end = clock.parse_instant(last)
    queued = backfilling.backfill(entry.name, start, end, at_most=count) if count else []
    return back(backfilling.after_backfill(len(queued)))


@blueprint.post("/schedule/cancel-backfill")
def cancel_backfill() -> Response:
    return back(backfilling.after_cancel(backfilling.cancel_backfill(request.form["name"], request.form["tag"])))


def _ask_to_backfill(entry: Entry, slots: list[datetime]) -> Question:
    count, zone = plural(len(slots), "slot"), entry.timing.zone
    pace = "side by side" if entry.overlap == "allow" else "one at a time, in slot order"
    return Question(
        f"Backfill {count} of {entry.name}?",
        f"Queue {plural(len(slots), 'run')}",
        counted=[len(slots), clock.iso(slots[-1])],
        consequence=f"They run {pace}. One button on the entry's page cancels those that have not ended.",
        facts={"First slot": local(slots[0], zone), "Last slot": local(slots[-1], zone), "Zone": zone.key},
    )
