"""Starting, reading and signalling runs from outside. Only public jobs exist there.

For a token with the scope `runs`, only the jobs with `http=True` do, and only the runs that it started.
"""

import json
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.errors import Invalid
from shared.fields import PlainJson, Storable, problems_of
from shared.runs.keys import start_once
from shared.runs.starters import record_starter, starter_of
from shared.users.tokens import RUNS, Bearer
from taskflow import BadInput, Job, NotFound
from taskflow.clock import parse_instant
from taskflow.history import Run, get_run, run_rows
from taskflow.operations import Receipt, deliver_signal, find_job, public_jobs, signal_name


class NewRun(BaseModel):
    model_config = ConfigDict(extra="forbid")

    job: Annotated[str, Field(max_length=200, description="The name of the job."), Storable]
    arguments: dict[Annotated[str, Storable], PlainJson] = Field(
        default_factory=dict, description="By name. Dates and times are text."
    )


def start_run(db: Session, bearer: Bearer, given: NewRun, key: str | None) -> int:
    job = _http_job(given.job) if bearer.scope == RUNS else _public_job(given.job)

    def start() -> int:
        run_id = _dispatch(db, job, given.arguments)
        if bearer.scope == RUNS and bearer.token_id:
            record_starter(db, run_id, bearer.token_id)
        return run_id

    run_id = start_once(db, bearer.user, key, [job.name, given.arguments], start) if key else start()
    # A second run would double the work of a program that has only been given a new token.
    if _is_anothers(db, bearer, run_id):
        raise Invalid("Idempotency-Key", "It has started this run already, but not with this token.")
    return run_id


def visible_run(db: Session, bearer: Bearer, run_id: int) -> Run:
    if _is_anothers(db, bearer, run_id):
        raise NotFound("There is no such run among those that this token started.")
    if db.scalar(select(run_rows.c.job).where(run_rows.c.id == run_id)) not in public_jobs():
        raise NotFound("There is no such run. It may have been pruned or forgotten.")
    return get_run(db, run_id)


def signal_run(db: Session, bearer: Bearer, run_id: int, name: str, value: Any) -> Receipt:
    visible_run(db, bearer, run_id)
    try:
        name = signal_name(name)
    except BadInput as error:
        raise Invalid("name", str(error)) from None
    try:
        return deliver_signal(run_id, name, value, db=db)
    except BadInput as error:
        raise Invalid("body", str(error)) from None


def _is_anothers(db: Session, bearer: Bearer, run_id: int) -> bool:
    return bearer.scope == RUNS and starter_of(db, run_id) != bearer.token_id


def _public_job(name: str) -> Job[...]:
    try:
        return find_job(name)
    except BadInput as error:
        raise Invalid("job", str(error)) from None


def _http_job(name: str) -> Job[...]:
    """One answer for a job that is closed and one that does not exist, and no hint that names a closed one."""
    with suppress(BadInput):
        if (job := find_job(name)).http:
            return job
    allowed = ", ".join(each.name for each in public_jobs().values() if each.http) or "there are none"
    raise Invalid("job", f"A token with the scope runs starts only the jobs that have http=True: {allowed}.")


def _dispatch(db: Session, job: Job[...], given: dict[str, Any]) -> int:
    arguments = _converted(job, given)
    try:
        return job.using(db=db).dispatch_many([arguments])[0]
    except BadInput as error:
        raise Invalid("arguments", str(error)) from None


def _converted(job: Job[...], given: dict[str, Any]) -> dict[str, Any]:
    types = job.signature.types
    written = json.dumps({name: _with_zone(name, types.get(name), value) for name, value in given.items()})
    try:
        arguments = job.signature.from_json(written)
    except ValidationError as error:
        name, sentences = next(iter(problems_of(error).items()))
        raise Invalid(f"arguments.{name}", sentences[0]) from None
    for name, parameter in job.signature.parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise Invalid(f"arguments.{name}", "It is required.")
    return arguments


def _with_zone(name: str, annotation: Any, value: Any) -> Any:
    """A time is read as on every other route, where no offset means UTC."""
    if not isinstance(value, str) or annotation not in (datetime, datetime | None):
        return value
    try:
        return parse_instant(value).isoformat()
    except BadInput as error:
        raise Invalid(f"arguments.{name}", str(error)) from None
