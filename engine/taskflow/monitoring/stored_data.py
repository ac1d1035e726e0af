"""For `doctor`: the stored runs, steps and sealed values that this code, with these keys, cannot read."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from sqlalchemy import JSON, Column, Row, String, Table, Text, case, cast, literal, select, tuple_

from taskflow.base.plurals import plural
from taskflow.database import reading
from taskflow.hosting import settings
from taskflow.hosting.extension import Problems
from taskflow.hosting.keys import SEALED, SEALED_START, Undecryptable, key_of, unseal
from taskflow.jobs.arguments import BadArguments
from taskflow.jobs.definition import known_jobs
from taskflow.jobs.limit_keys import PREFIX, decrypted, is_encrypted
from taskflow.jobs.results import replayed_result
from taskflow.jobs.values.codec import Unstorable
from taskflow.jobs.values.returned import pickled_in, returned_by
from taskflow.jobs.workflow.exceptions import load_exception
from taskflow.jobs.workflow.origins import Origin
from taskflow.jobs.workflow.records import REPEAT
from taskflow.jobs.workflow.source import named_steps
from taskflow.jobs.workflow.step import CALLS
from taskflow.ledger.tables import CANCELLED, DONE, FAILED, LIVE_STATES, QUEUED, SUSPENDED, ended_as, runs, state_is
from taskflow.ledger.workflow_tables import Kind, steps
from taskflow.migrations import metadata

STEPS_BATCH, ROWS_BATCH = 500, 2000
_END = "end the runs with `taskflow queue:cancel` or `queue:forget`."
_FIX = f"Keep what was recorded readable: give new fields defaults, and keep old fields, classes and jobs. Or {_END}"
#: These hold whatever a caller gave, which may be a token that the app has encrypted with a key of its own.
_GIVEN_IN_CLEAR = {"name", "tag", "unique_key", "debounce_key", "request_id", "trace", "reason", "finding", "refusal"}


def unreadable_runs() -> Problems:
    counts: Counter[tuple[str, str]] = Counter()
    examples: dict[tuple[str, str], int] = {}
    for state in (state_is(QUEUED), state_is(SUSPENDED), ended_as(FAILED)):
        with reading() as db:
            stored = select(runs.c.id, runs.c.job, runs.c.arguments).where(state).execution_options(yield_per=500)
            for run_id, job, arguments in db.execute(stored):
                if problem := _unrunnable(job, arguments):
                    counts[problem] += 1
                    examples.setdefault(problem, run_id)
    for (cause, fix), count in counts.most_common(20):
        yield f"{count:,} waiting or failed, such as run {examples[cause, fix]}: {cause}", fix
    _, previous = settings().key_variables()
    for lost in unreadable_data():
        rows = f"{plural(lost.rows, 'row')} of {lost.table}" + (lost.example and f", such as {lost.example}")
        yield (
            f"{rows}: no key decrypts the {', '.join(sorted(lost.columns))}.",
            f"Keep the old key in {previous} until these have ended and been pruned. If it is lost, {_END}",
        )


def _unrunnable(name: str, arguments: str) -> tuple[str, str] | None:
    if (job := known_jobs().get(name)) is None:
        return (f"no job is named {name}.", f"Restore the job or add its module to TASKFLOW_MODULES, or {_END}")
    try:
        job.signature.load(unseal(arguments))
    except Undecryptable:
        return None  # `unreadable_data` finds it
    except BadArguments as error:
        return f"the arguments no longer fit. {error}", f"Keep the old parameters and give new ones defaults, or {_END}"
    return None


def unreadable_steps() -> Problems:
    """The workflows that this code would hold."""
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
            page = db.execute(theirs.where(steps.c.id > last).order_by(steps.c.id).limit(STEPS_BATCH)).all()
        if not page:
            return
        yield from (each for each in page if not each.cancelled)
        last = page[-1].id


def _read(step: Row[*tuple[Any, ...]]) -> None:
    if step.kind == Kind.GATHER:
        results = select(runs.c.job, runs.c.result).where(runs.c.step_id == step.id, runs.c.state == DONE)
        with reading() as db:
            for job, result in db.execute(results.execution_options(yield_per=STEPS_BATCH)):
                replayed_result(job, result and unseal(result))
    elif step.undo:
        _read_undo(step.undo["job"], step.undo["arguments"])
    elif step.kind in CALLS and step.finished_at and step.raised:
        load_exception(unseal(step.raised), lambda _what: None)
    elif step.kind in (*CALLS, Kind.CURSOR) and step.value:
        function = _function_of(step.name, Origin.of(step.origin)) if step.origin and step.kind in CALLS else None
        (returned_by(function).load if function else pickled_in)(unseal(step.value))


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


@dataclass
class Unreadable:
    table: str
    columns: set[str] = field(default_factory=set)
    rows: int = 0
    #: The first of them, as "run 7" if it belongs to a run. A row with no key has no name.
    example: str = ""


def unreadable_data() -> Iterator[Unreadable]:
    """No list says which columns are sealed, so none can be left off it: any text or JSON is searched."""
    for table in metadata.sorted_tables:
        found = Unreadable(table.name)
        names = [each.name for each in table.c if _may_be_sealed(each)]
        for row in _rows(table, names):
            texts = zip(names, row[len(table.primary_key) :], strict=False)
            if lost := {name for name, text in texts if text and not _opens(text)}:
                found.columns |= lost
                found.rows += 1
                found.example = found.example or _described(table, row)
        if found.rows:
            yield found


def _opens(text: str) -> bool:
    """A limit's key counts too, since a start may count against a rate for longer than its run is kept."""
    return bool(decrypted(text)) if is_encrypted(text) else None not in map(key_of, SEALED.findall(text))


def _may_be_sealed(column: Column[Any]) -> bool:
    kind = getattr(column.type, "impl_instance", column.type)
    return isinstance(kind, String | JSON) and column.name not in _GIVEN_IN_CLEAR


def _rows(table: Table, names: list[str]) -> Iterator[Row[*tuple[Any, ...]]]:
    """Each one's primary key, those of these columns that hold something sealed, and its run if it names one."""
    if not names:
        return
    key, texts = list(table.primary_key), [cast(table.c[name], Text) for name in names]
    sealed = (case((text.contains(SEALED_START) | text.startswith(PREFIX), text)) for text in texts)
    of_run = [table.c.run_id.label("of_run")] if "run_id" in table.c else []
    page = first = select(*key, *sealed, *of_run).order_by(*key).limit(ROWS_BATCH if key else None)
    while True:
        count = 0
        # A transaction for each page, so that none outlasts its deadline.
        with reading() as db:
            for row in db.execute(page.execution_options(yield_per=100)):
                count += 1
                yield row
        if count < ROWS_BATCH or not key:
            return
        page = first.where(tuple_(*key) > tuple_(*map(literal, row[: len(key)], (each.type for each in key))))


def _described(table: Table, row: Row[*tuple[Any, ...]]) -> str:
    if table is runs or "run_id" in table.c:
        return f"run {row.id if table is runs else row.of_run}"
    return repr(row[0]) if len(table.primary_key) else ""
