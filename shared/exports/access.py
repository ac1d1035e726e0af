"""Asking for, reading and deleting exports, as their owner."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationInfo, field_validator, model_validator
from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from shared.errors import Invalid, TooMany
from shared.exports.layout import Layout
from shared.exports.tables import DONE, IS_PENDING, PENDING, Export
from shared.exports.transitions import HAS_LIVE_RUN, mark_withdrawn
from shared.fields import Word, Zone
from shared.storage.owners import delete_if_ours
from shared.tasks.filters import TaskFilter
from shared.users.tables import User
from taskflow import NotFound
from taskflow.database import lock, reading, transaction
from taskflow.history import run_rows
from taskflow.operations import cancel, lock_run

MAX_PENDING = 20
WITHHELD = "It was made with an admin's view of all tasks, and its owner is no longer an admin."


class TakesFilters(BaseModel):
    """Answers give the filters as one object, so a request may too."""

    filters: TaskFilter | None = Field(
        None, exclude=True, description="All the filters at once, as an answer has them. One given beside it wins."
    )

    @model_validator(mode="after")
    def _spread(self) -> Self:
        if "filters" in self.model_fields_set:
            for name in TaskFilter.model_fields.keys() - self.model_fields_set:
                setattr(self, name, getattr(self.filters, name, None))
        return self


class NewExport(TakesFilters, TaskFilter, Layout):
    format: Annotated[Literal["csv", "xlsx", "jsonl"], Word] = Field("csv", description="The kind of file.")
    timezone: Zone = Field(default_factory=str, description="Of the file's times. By default yours, or UTC for jsonl.")
    notify: bool = Field(False, description="Mail the link, however quick the export is.")

    def chosen_filters(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(TaskFilter.model_fields), exclude_none=True)

    def layout(self, default_zone: str) -> dict[str, Any]:
        """What differs from a default `Layout`."""
        chosen = self.model_dump(include=set(Layout.model_fields)) | {"timezone": self.timezone or default_zone}
        return Layout(**chosen).model_dump(exclude_defaults=True)

    @field_validator("format")
    @classmethod
    def _takes_the_separator(cls, chosen: str, others: ValidationInfo) -> str:
        if chosen != "csv" and others.data.get("separator", ",") != ",":
            raise ValueError("Only csv has a separator")
        return chosen


def accept_export(db: Session, user: User, given: NewExport, key: str | None = None) -> Export:
    """A new export, which has no run yet; or the one that this idempotency key made before."""
    lock(db, f"exports of {user.id}")
    wanted = {"format": given.format, "filters": given.chosen_filters(), "notify": given.notify}
    if key and (earlier := db.scalar(select(Export).where(Export.user_id == user.id, Export.idempotency_key == key))):
        # It is the same request, though the owner's zone may have changed since.
        repeated = wanted | {"layout": given.layout(Layout(**earlier.layout).timezone)}
        if any(getattr(earlier, name) != value for name, value in repeated.items()):
            raise Invalid("Idempotency-Key", "It was used before, for a different export.")
        return earlier
    if db.execute(select(func.count()).where(Export.user_id == user.id, IS_PENDING)).scalar_one() >= MAX_PENDING:
        raise TooMany(f"You have {MAX_PENDING} exports pending. Wait for one, or delete one.", retry_after=10)
    # People read a spreadsheet's times as their own. A program reads jsonl, and expects those of the API.
    layout = given.layout("UTC" if given.format == "jsonl" else user.timezone)
    export = Export(user_id=user.id, idempotency_key=key, layout=layout, **wanted)
    db.add(export)
    db.flush()
    return export


def get_export(db: Session, user: User, export_id: int) -> Export:
    if export := db.scalar(select(Export).where(Export.id == export_id, Export.user_id == user.id)):
        return export
    raise NotFound("There is no such export.")


def is_withheld(export: Export, owner: User) -> bool:
    """Whether its file shows more than its owner may see by now."""
    return bool(export.needs_admin) and not owner.admin


def list_exports(db: Session, user: User, *, before: int | None, limit: int) -> list[Export]:
    query = select(Export).where(Export.user_id == user.id).order_by(Export.id.desc()).limit(limit)
    return list(db.scalars(query.where(Export.id < before) if before else query))


def percent_done(db: Session, exports: Sequence[Export]) -> dict[int, int]:
    """By export id. Only a finished export is at 100."""
    pending = [export.run_id for export in exports if export.status == PENDING]
    run = run_rows.c
    reports = select(run.id, run.progress * 100 // run.progress_of).where(run.id.in_(pending))
    running = reports.where(run.state == "running", run.progress_of > 0)
    of_run = {run_id: min(percent, 99) for run_id, percent in db.execute(running)} if pending else {}
    return {export.id: 100 if export.status == DONE else of_run.get(export.run_id, 0) for export in exports}


def delete_export(user: User, export_id: int) -> None:
    """Stop its run, so that no file can appear; then delete the file, and only then the row."""
    with transaction() as db:
        if run_id := get_export(db, user, export_id).run_id:
            lock_run(db, run_id)
            if db.scalar(select(Export.id).where(Export.id == export_id, HAS_LIVE_RUN)):
                mark_withdrawn(db, export_id)
                cancel(db, run_id, "Its owner deleted the export.")
    with reading() as db:
        file = db.scalar(select(Export.file).where(Export.id == export_id))
    if file:
        delete_if_ours(file)
    with transaction() as db:
        db.execute(delete(Export).where(Export.id == export_id))
