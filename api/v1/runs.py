from typing import Annotated, Any, Literal, cast

from flask import request, url_for
from pydantic import BaseModel, Field, TypeAdapter

from api.bodies import JsonRequest
from api.errors import retry_after
from api.v1.base import Output, api_blueprint, bearer, caller
from shared.fields import PlainJson, Storable, Time
from shared.runs import access
from shared.runs.access import NewRun
from shared.users.tokens import API, RUNS
from taskflow import Forbidden
from taskflow.database import reading, transaction
from taskflow.operations import shown_result

blueprint = api_blueprint("runs", scopes=(API, RUNS))
_FOR_ADMINS: Any = {403: "The caller is not an admin."}
_SIGNAL_VALUE: TypeAdapter[Any] = TypeAdapter(PlainJson)


class Run(Output):
    id: int
    job: str
    state: Literal["queued", "running", "suspended", "done", "failed", "skipped", "cancelled"]
    reason: str | None = Field(description="Why it ended as it did, or what it waits for.")
    cause: str | None = Field(description="The same for code, where one applies, such as `timeout` or `no result`.")
    progress: int | None
    progress_of: int | None
    created_at: Time
    started_at: Time | None = Field(description="Of its latest attempt.")
    finished_at: Time | None
    result: Any = Field(
        default=None, description="What the job returned, which may be null. It is left out while there is none."
    )
    no_result: str | None = Field(description="Why there is no result, or null if there is one.")

    def model_dump(self, **options: Any) -> dict[str, Any]:
        """A missing result must not go out as null."""
        options["exclude_unset"] = True
        return super().model_dump(**options)


class SentSignal(BaseModel):
    counted: bool = Field(description="False if the run has had this signal, or its wait or the run is over.")
    waits_for: list[str] = Field(
        description="The signals that the run was waiting for. One of another name is kept, and may be misspelt."
    )


class RunHeaders(BaseModel):
    # APIFlask looks a header up by the field's name, and documents it by its alias.
    model_config = {"validate_by_name": True}

    idempotency_key: Annotated[str, Field(max_length=255), Storable] = Field(
        "", alias="Idempotency-Key", description="A request that repeats this key gets the same run."
    )


@blueprint.before_request
def admit_admins() -> None:
    if not caller().admin:
        raise Forbidden("This is for admins only.")


@blueprint.post("/runs")
@blueprint.input(RunHeaders, location="headers", arg_name="headers")
@blueprint.input(NewRun, arg_name="given")
@blueprint.output(Run, 202)
@blueprint.doc(responses=_FOR_ADMINS)
def create(headers: RunHeaders, given: NewRun) -> tuple[Run, dict[str, str]]:
    """Queue a run of a job"""
    with transaction() as db:
        run_id = access.start_run(db, bearer(), given, headers.idempotency_key.strip() or None)
    return _present(run_id), {"Location": url_for(".show", id=run_id)}


@blueprint.get("/runs/<int:id>")
@blueprint.output(Run)
@blueprint.doc(responses=_FOR_ADMINS)
def show(id: int) -> tuple[Run, dict[str, str]]:
    """See how a run is doing, and get its result"""
    run = _present(id)
    return run, {} if run.finished_at else retry_after(1)


@blueprint.post("/runs/<int:id>/signals/<path:name>")
@blueprint.output(SentSignal)
@blueprint.doc(responses=_FOR_ADMINS | {422: "The name or the value cannot be stored, or the value is null."})
def signal(id: int, name: str) -> SentSignal:
    """Send a signal to a workflow"""
    value = _SIGNAL_VALUE.validate_python(cast(JsonRequest, request).json_value(empty=True))
    with transaction() as db:
        return SentSignal(**access.signal_run(db, bearer(), id, name, value)._asdict())


def _present(run_id: int) -> Run:
    with reading() as db:
        run = access.visible_run(db, bearer(), run_id)
        result = shown_result(db, run)
    fields = vars(run) | result.as_fields() | {"cause": result.cause}
    if result.pending and run.finished_at:
        # A poller stops at `done`, so it must not see that before the result.
        fields |= {"state": "running", "finished_at": None}
    return Run.model_validate(fields)
