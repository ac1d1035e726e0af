"""Recurring exports, as their owner sees them. Each has an entry in the engine's schedule, which holds its pauses."""

from contextlib import suppress
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, Field, StringConstraints, create_model
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from shared.exports.access import NewExport, TakesFilters
from shared.exports.tables import IS_PENDING, Export, ExportSchedule
from shared.fields import Storable, Zone
from shared.users.tables import User
from taskflow import Job, NotFound, Refused
from taskflow.database import lock
from taskflow.schedule import next_slots, operations

MAX_SCHEDULES = 10
MIN_GAP = timedelta(hours=1)


def _at_most_hourly(cron: str) -> str:
    # In UTC, where no clock change brings two slots closer. Two in one hour would be among any three in a row.
    if any(later - earlier < MIN_GAP for earlier, later in pairwise(next_slots(cron, count=3))):
        raise ValueError("An export may recur at most once an hour, so name one minute, as in 0 8 * * mon")
    return " ".join(cron.split())


Cron = Annotated[str, StringConstraints(max_length=200), Storable, AfterValidator(_at_most_hourly)]


class NewSchedule(NewExport):
    cron: Cron = Field(description="Five fields or a macro, at most hourly: `0 8 * * mon`.")
    timezone: Zone = Field(default_factory=str, description="Of `cron` and of the file's times. By default, yours.")
    paused: bool = Field(False, description="While it is true, no export is made.")
    notify: bool = Field(True, description="Mail the link each time.")


_OPTIONAL: dict[str, Any] = {
    name: (field.rebuild_annotation(), Field(default_factory=lambda: None, description=field.description))
    for name, field in NewSchedule.model_fields.items()
    if name not in TakesFilters.model_fields
}
ScheduleChanges = create_model(
    "ScheduleChanges",
    __doc__="What is left out stays as it is. `null` removes a filter, or the choice of columns.",
    __base__=TakesFilters,
    __config__={"extra": "forbid"},
    **_OPTIONAL,
)


class Standing(NamedTuple):
    paused: bool
    paused_by: Literal["owner", "operator"] | None
    next_due: datetime | None
    last_export_id: int | None


def create_schedule(db: Session, user: User, given: NewSchedule, job: Job[...]) -> ExportSchedule:
    """`job` is what each slot runs, with the schedule's id."""
    lock(db, f"exports of {user.id}")
    if db.execute(select(func.count()).where(ExportSchedule.user_id == user.id)).scalar_one() >= MAX_SCHEDULES:
        raise Refused(f"You have {MAX_SCHEDULES} recurring exports, which is the limit. Change or delete one.")
    schedule = ExportSchedule(user_id=user.id)
    _store(db, schedule, given.model_copy(update={"timezone": given.timezone or user.timezone}), job)
    return schedule


def change_schedule(db: Session, user: User, schedule_id: int, given: BaseModel, job: Job[...]) -> ExportSchedule:
    lock(db, f"exports of {user.id}")
    schedule = get_schedule(db, user, schedule_id)
    changes = given.model_dump(mode="json", exclude_unset=True)
    if not operations.listing_of(db, schedule.entry):
        raise Refused("An operator has removed this recurring export from the schedule, so it can only be deleted.")
    if changes.get("paused") is False and _is_paused_by_operator(db, schedule):
        raise Refused("An operator has paused this recurring export, and only an operator can continue it.")
    kept = schedule.export | {"cron": schedule.cron, "paused": _is_paused_by_owner(db, schedule)}
    if changes.get("format", "csv") != "csv":
        del kept["separator"]
    _store(db, schedule, NewSchedule(**kept | changes), job)
    return schedule


def delete_schedule(db: Session, user: User, schedule_id: int) -> None:
    """The exports that it has made stay."""
    lock(db, f"exports of {user.id}")
    schedule = get_schedule(db, user, schedule_id)
    with suppress(NotFound):  # an operator has removed it
        operations.remove(schedule.entry)
    db.delete(schedule)


def get_schedule(db: Session, user: User, schedule_id: int) -> ExportSchedule:
    if (schedule := db.get(ExportSchedule, schedule_id)) and schedule.user_id == user.id:
        return schedule
    raise NotFound("There is no such recurring export.")


def list_schedules(db: Session, user: User, *, after: int, limit: int) -> list[ExportSchedule]:
    theirs = select(ExportSchedule).where(ExportSchedule.user_id == user.id, ExportSchedule.id > after)
    return list(db.scalars(theirs.order_by(ExportSchedule.id).limit(limit)))


def standing_of(db: Session, schedule: ExportSchedule) -> Standing:
    """One whose entry an operator has removed counts as paused by them."""
    listing = operations.listing_of(db, schedule.entry)
    last_export_id = db.scalar(select(func.max(Export.id)).where(*_made_by(schedule)))
    if not listing or _is_paused_by_operator(db, schedule):
        return Standing(True, "operator", None, last_export_id)
    if _is_paused_by_owner(db, schedule):
        return Standing(True, "owner", None, last_export_id)
    return Standing(False, None, listing.next_due, last_export_id)


def pending_export_of(db: Session, schedule: ExportSchedule) -> int | None:
    return db.scalar(select(Export.id).where(*_made_by(schedule), IS_PENDING).limit(1))


def _is_paused_by_operator(db: Session, schedule: ExportSchedule) -> bool:
    return operations.is_paused(db, schedule.entry) or operations.is_paused(db)


def _is_paused_by_owner(db: Session, schedule: ExportSchedule) -> bool:
    return operations.is_paused(db, schedule.entry, by_owner=True)


def _made_by(schedule: ExportSchedule) -> tuple[Any, ...]:
    return Export.user_id == schedule.user_id, Export.schedule_id == schedule.id


def _store(db: Session, schedule: ExportSchedule, given: NewSchedule, job: Job[...]) -> None:
    schedule.cron, schedule.export = given.cron, given.model_dump(mode="json", exclude={"cron", "paused"})
    db.add(schedule)
    db.flush()
    arguments = {"schedule_id": schedule.id}
    operations.add(schedule.entry, job, given.cron, given.timezone, arguments=arguments, replace=True)
    (operations.pause if given.paused else operations.resume)(schedule.entry, by_owner=True)
