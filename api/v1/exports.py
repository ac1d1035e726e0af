from collections.abc import Sequence
from typing import Annotated, Any, Literal

from apiflask import EmptySchema
from flask import Response, url_for
from pydantic import BaseModel, Field
from sqlalchemy.orm import Session

from api.downloads import download
from api.v1.base import Next, Output, PageQuery, api_blueprint, caller
from shared.exports import access, tables
from shared.exports.access import NewExport
from shared.exports.formats import FORMATS
from shared.fields import Storable, Time
from taskflow.database import reading, transaction
from workers.jobs.export import build

blueprint = api_blueprint("exports")
_FILE: Any = {"content": {each.media_type: {} for each in FORMATS.values()}}
_DOWNLOAD_RESPONSES: Any = {
    200: {"description": "The file.", **_FILE},
    206: {"description": "The part that Range asked for.", **_FILE},
    409: "The export is not ready yet. See Retry-After.",
    410: "The export failed, its file is gone, or it holds what only an admin may see.",
    416: "The range starts past the end of the file.",
}


class AcceptedExport(Output):
    id: int
    user_id: int
    status: Literal["pending", "done", "failed"]


class ExportChoices(Output):
    format: str
    filters: dict[str, Any] = Field(description="Those that were given. A request takes them in this form too.")
    columns: list[str] | None = Field(None, description="None for the format's usual ones.")
    separator: str = ","
    timezone: str = "UTC"
    notify: bool


class Export(ExportChoices, AcceptedExport):
    schedule_id: int | None = Field(description="The recurring export that asked for it.")
    rows: int | None
    progress: int = Field(0, description="Per cent.")
    error: str | None
    created_at: Time
    expires_at: Time


class ExportPage(BaseModel):
    data: list[Export]
    next: Next


class ExportHeaders(BaseModel):
    # APIFlask looks a header up by the field's name, and documents it by its alias.
    model_config = {"validate_by_name": True}

    idempotency_key: Annotated[str, Field(max_length=255), Storable] = Field(
        "", alias="Idempotency-Key", description="A request that repeats this key gets the same export."
    )


@blueprint.post("/exports")
@blueprint.input(ExportHeaders, location="headers", arg_name="headers")
@blueprint.input(NewExport, arg_name="given")
@blueprint.output(AcceptedExport, 202)
@blueprint.doc(responses={429: f"The caller has {access.MAX_PENDING} exports pending."})
def create(headers: ExportHeaders, given: NewExport) -> tuple[AcceptedExport, dict[str, str]]:
    """Ask for a file of the tasks that you may see"""
    with transaction() as db:
        export = access.accept_export(db, caller(), given, headers.idempotency_key.strip() or None)
        export.run_id = export.run_id or build.dispatch(export.id, export.user_id)
    return AcceptedExport.model_validate(export), {"Location": url_for(".show", id=export.id)}


@blueprint.get("/exports")
@blueprint.input(PageQuery, location="query", arg_name="query")
@blueprint.output(ExportPage)
def index(query: PageQuery) -> ExportPage:
    """List your exports, newest first"""
    with reading() as db:
        exports, cursor = query.fetch(lambda limit: access.list_exports(db, caller(), before=query.cursor, limit=limit))
        return ExportPage(data=_present(db, exports), next=cursor)


@blueprint.get("/exports/<int:id>")
@blueprint.output(Export)
def show(id: int) -> Export:
    """See how an export is doing"""
    with reading() as db:
        return _present(db, [access.get_export(db, caller(), id)])[0]


@blueprint.delete("/exports/<int:id>")
@blueprint.output(EmptySchema, 204)
def delete(id: int) -> str:
    """Delete an export, and cancel it if it is pending"""
    access.delete_export(caller(), id)
    return ""


@blueprint.get("/exports/<int:id>/download")
@blueprint.doc(responses=_DOWNLOAD_RESPONSES)
def file(id: int) -> Response:
    """Download an export"""
    with reading() as db:
        export = access.get_export(db, caller(), id)
    return download(export, caller())


def _present(db: Session, exports: Sequence[tables.Export]) -> list[Export]:
    percent = access.percent_done(db, exports)
    return [
        Export.model_validate(each).model_copy(update=each.layout | {"progress": percent[each.id]}) for each in exports
    ]
