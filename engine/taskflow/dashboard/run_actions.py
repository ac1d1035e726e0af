"""Retrying, cancelling or forgetting one run, or the runs that a filter has counted."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from flask import Blueprint, abort, redirect, request, url_for
from sqlalchemy import func, select
from werkzeug import Response

from taskflow.base.plurals import plural
from taskflow.dashboard.confirming import Question, confirmed
from taskflow.dashboard.forms import back, optional_time, posted
from taskflow.dashboard.run_search import Search
from taskflow.database import reading, transaction
from taskflow.ledger.run_filter import RunFilter
from taskflow.ledger.start_window import waiting_once
from taskflow.ledger.tables import CANCELLED, FAILED, LIVE_STATES, runs
from taskflow.operations import bulk, control

blueprint = Blueprint("run_actions", __name__, url_prefix="/runs")
#: A request does as much of a large action as fits in this time, and says so.
BULK_SECONDS = 15
#: Their ids travel in the confirmation's form.
MAX_COUNTED = 50_000


class Action(NamedTuple):
    apply: bulk.Action
    done: str
    states: Sequence[str]
    consequence: str


_ACTIONS = {
    "retry": Action(control.retry, "Retried", (FAILED, CANCELLED), "Each is queued again, with all its tries."),
    "cancel": Action(control.cancel, "Cancelled", LIVE_STATES, "Their parts are cancelled with them."),
    "forget": Action(control.forget, "Forgot", (FAILED, CANCELLED), "They are deleted for good, with their parts."),
}


@blueprint.post("/<int(max=999999999999999999):id>/<any(retry, cancel, forget):verb>")
def act(id: int, verb: str) -> Response:
    with transaction() as db:
        if verb == "retry":
            control.retry(db, id, ended_by=posted("ended_by", optional_time))
        else:
            _ACTIONS[verb].apply(db, id)
    elsewhere = (
        url_for("taskflow.runs.index", state=FAILED) if verb == "forget" and "stay" not in request.form else None
    )
    return back(f"{_ACTIONS[verb].done} run {id}.", to=elsewhere)


@blueprint.post("/<int(max=999999999999999999):id>/start")
def start(id: int) -> Response:
    with transaction() as db:
        control.start_now(db, id)
    return back(f"Run {id} is due now.")


@blueprint.route("/<any(retry, cancel, forget):verb>", methods=["GET", "POST"])
def act_on_all(verb: str) -> Response:
    action = _ACTIONS[verb]
    with reading() as db:
        search = Search(db)
    listing = url_for("taskflow.runs.index", **search.typed)  # type: ignore[arg-type]
    if search.problems:
        return redirect(listing, 303)
    if search.filter.state not in action.states:
        return back(f"To {verb} runs, choose the state {' or '.join(action.states)}.", "bad", to=listing)
    gaps, ended_by = confirmed(lambda: _question(verb, search, listing))
    return _apply(action, replace(search.filter, ended_by=optional_time(ended_by)), list(accumulate(gaps)))


def _question(verb: str, search: Search, listing: str) -> Question:
    with reading() as db:
        matching = select(runs.c.id, runs.c.finished_at).where(*search.filter.conditions(db))
        # To cancel the oldest would let those behind them start.
        end, order = ("newest", runs.c.id.desc()) if verb == "cancel" else ("oldest", runs.c.id.asc())
        ids = sorted(db.scalars(matching.order_by(order).limit(MAX_COUNTED)))
        total, ended_by = db.execute(select(func.count(), func.max(matching.subquery().c.finished_at))).one()
    if not ids:
        abort(back("No run matches, so nothing was changed.", "bad", to=listing))
    these, consequence = plural(len(ids), f"{search.filter.state} run"), _ACTIONS[verb].consequence
    if total > len(ids) == MAX_COUNTED:
        consequence += f" These are the {end} of the {total:,} that match."
    return Question(
        f"{verb.capitalize()} {these}?",
        button=f"{verb.capitalize()} {plural(len(ids), 'run')}",
        # The gaps between ids compress to almost nothing. The time leaves out a run that has ended again since.
        counted=[[later - earlier for earlier, later in pairwise([0, *ids])], ended_by and ended_by.isoformat()],
        consequence=consequence,
        facts=search.in_words(),
        back=request.values.get("back") or listing,
    )


def _apply(action: Action, only: RunFilter, ids: Sequence[int]) -> Response:
    stop_at = time.monotonic() + BULK_SECONDS
    with waiting_once():
        if action.apply is control.cancel:
            results = list(bulk.cancel_all(only, ids, stop_at=stop_at))
        else:
            results = list(bulk.apply_to_all(action.apply, only, ids, stop_at=stop_at))
    done, refusals = results.count(None), list(filter(None, results))
    sentences = [f"{action.done} {plural(done, 'run')}."]
    if refusals:
        sentences.append(f"{plural(len(refusals), 'was', 'were')} refused, the last because: {str(refusals[-1])[:300]}")
    if (left := len(ids) - len(results)) and time.monotonic() > stop_at:
        sentences.append(f"Time ran out with {left:,} to go: press again to go on.")
    elif left:
        sentences.append(f"{left:,} had changed already, perhaps along with another run.")
    return back(" ".join(sentences), "bad" if refusals else "good")
