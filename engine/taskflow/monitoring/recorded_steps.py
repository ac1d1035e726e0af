"""For `doctor`: the workflows that this code would hold, since it cannot read what they have recorded."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any

from sqlalchemy import Row, select

from taskflow.database import reading
from taskflow.hosting.extension import Problems
from taskflow.hosting.keys import Undecryptable, unseal
from taskflow.jobs.arguments import BadArguments
from taskflow.jobs.definition import known_jobs
from taskflow.jobs.results import replayed_result
from taskflow.jobs.values.codec import Unstorable
from taskflow.jobs.values.returned import returned_by, value_type
from taskflow.jobs.workflow.exceptions import load_exception
from taskflow.jobs.workflow.origins import Origin
from taskflow.jobs.workflow.records import REPEAT
from taskflow.jobs.workflow.source import named_steps
from taskflow.jobs.workflow.step import CALLS
from taskflow.ledger.tables import CANCELLED, DONE, FAILED, LIVE_STATES, runs
from taskflow.ledger.workflow_tables import Kind, steps

BATCH = 500
_FIX = (
    "Keep what was recorded readable: give new fields defaults, and keep the old classes and jobs. "
    "Or end the runs with `taskflow queue:cancel` or `queue:forget`."
)


def unreadable_steps() -> Problems:
    runs_of: dict[str, set[int]] = {}
    for step in _steps_that_may_be_replayed():
        try:
            _read(step)
        except Unstorable as error:
            runs_of.setdefault(f"the recorded {step.kind} of {step.job} {error}", set()).add(step.run_id)
        except Undecryptable:
            continue  # `unreadable_data` finds it
    for cause, count in Counter({cause: len(ids) for cause, ids in runs_of.items()}).most_common(20):
        yield f"{count:,} would be held or not undone, such as run {min(runs_of[cause])}: {cause}.", _FIX


def _steps_that_may_be_replayed() -> Iterator[Row[*tuple[Any, ...]]]:
    theirs = select(steps, runs.c.job).join_from(steps, runs).where(runs.c.state.in_([*LIVE_STATES, FAILED, CANCELLED]))
    last = 0
    while True:
        with reading() as db:
            page = db.execute(theirs.where(steps.c.id > last).order_by(steps.c.id).limit(BATCH)).all()
        if not page:
            return
        yield from (each for each in page if not each.cancelled)
        last = page[-1].id


def _read(step: Row[*tuple[Any, ...]]) -> None:
    if step.kind == Kind.GATHER:
        results = select(runs.c.job, runs.c.result).where(runs.c.step_id == step.id, runs.c.state == DONE)
        with reading() as db:
            for job, result in db.execute(results.execution_options(yield_per=BATCH)):
                replayed_result(job, result and unseal(result))
    elif step.undo:
        _read_undo(step.undo["job"], step.undo["arguments"])
    elif step.kind in CALLS and step.finished_at and step.raised:
        load_exception(unseal(step.raised), lambda _what: None)
    elif step.kind in CALLS and step.value:
        function = _function_of(step.name, Origin.of(step.origin)) if step.origin else None
        (returned_by(function) if function else value_type(Any)).load(unseal(step.value))


def _read_undo(name: str, arguments: str) -> None:
    if name not in known_jobs():
        raise Unstorable(f"is a run of {name}, and no job has that name")
    try:
        known_jobs()[name].signature.load(unseal(arguments))
    except BadArguments as error:
        raise Unstorable(f"no longer fits {str(error).rstrip('.')}") from None


def _function_of(name: str, origin: Origin) -> Any:
    """The one that the code names for the step now, or else the one that it called. A local one cannot be found."""
    named = [each for each in named_steps(origin.module, origin.function) if not each.is_variable]
    spelled = [each.function for each in named if each.pattern.fullmatch(REPEAT.sub("", name))]
    places = [[origin.module, spelled[0] or ""]] if len(spelled) == 1 else []
    for module, path in [*places, (origin.callee or ":").split(":", 1)]:
        with suppress(KeyError, AttributeError):
            return attrgetter(path)(sys.modules[module])
    return None
