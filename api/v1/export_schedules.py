from typing import Literal

from apiflask import EmptySchema
from flask import url_for
from pydantic import BaseModel, Field
from sqlalchemy.orm import Session

from api.v1.base import Next, PageQuery, api_blueprint, caller
from api.v1.exports import ExportChoices
from shared.exports import schedules, tables
from shared.exports.access import NewExport
from shared.exports.schedules import MAX_SCHEDULES, NewSchedule, ScheduleChanges
from shared.fields import Time
from taskflow.database import reading, transaction
from workers.jobs.export import recur

blueprint = api_blueprint("export-schedules")


class ExportSchedule(ExportChoices):
    id: int
    cron: str
    paused: bool
    paused_by: Literal["owner", "operator"] | None = Field(description="Only an operator ends an operator's pause.")
    next_due: Time | None = Field(description="None while it is paused.")
    last_export_id: int | None = Field(description="The newest of its exports that still exists.")
    entry: str = Field(description="Its name in the schedule, for `taskflow schedule:why`.")
    created_at: Time


class ExportSchedulePage(BaseModel):
    data: list[ExportSchedule]
    next: Next


@blueprint.post("/export-schedules")
@blueprint.input(NewSchedule, arg_name="given")
@blueprint.output(ExportSchedule, 201)
@blueprint.doc(responses={409: f"The caller has {MAX_SCHEDULES} recurring exports."})
def create(given: NewSchedule) -> tuple[ExportSchedule, dict[str, str]]:
    """Have an export made, and mailed to you, again and again"""
    with transaction() as db:
        made = _present(db, schedules.create_schedule(db, caller(), given, recur))
    return made, {"Location": url_for(".show", id=made.id)}


@blueprint.get("/export-schedules")
@blueprint.input(PageQuery, location="query", arg_name="query")
@blueprint.output(ExportSchedulePage)
def index(query: PageQuery) -> ExportSchedulePage:
    """List your recurring exports"""
    with reading() as db:
        found, cursor = query.fetch(
            lambda limit: schedules.list_schedules(db, caller(), after=query.cursor, limit=limit)
        )
        return ExportSchedulePage(data=[_present(db, each) for each in found], next=cursor)


@blueprint.get("/export-schedules/<int:id>")
@blueprint.output(ExportSchedule)
def show(id: int) -> ExportSchedule:
    """Read a recurring export"""
    with reading() as db:
        return _present(db, schedules.get_schedule(db, caller(), id))


@blueprint.patch("/export-schedules/<int:id>")
@blueprint.input(ScheduleChanges, arg_name="given")
@blueprint.output(ExportSchedule)
@blueprint.doc(responses={409: "An operator has removed it, or has paused it and this would continue it."})
def change(id: int, given: BaseModel) -> ExportSchedule:
    """Change, pause or continue a recurring export"""
    with transaction() as db:
        return _present(db, schedules.change_schedule(db, caller(), id, given, recur))


@blueprint.delete("/export-schedules/<int:id>")
@blueprint.output(EmptySchema, 204)
def delete(id: int) -> str:
    """End a recurring export"""
    with transaction() as db:
        schedules.delete_schedule(db, caller(), id)
    return ""


def _present(db: Session, schedule: tables.ExportSchedule) -> ExportSchedule:
    return ExportSchedule(
        **{name: getattr(schedule, name) for name in ("id", "cron", "entry", "created_at")},
        **schedules.standing_of(db, schedule)._asdict(),
        **schedule.export,
        filters=NewExport(**schedule.export).chosen_filters(),
    )
