"""What needs attention about exports."""

from collections.abc import Iterator

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from shared.exports.stuck import STUCK_AFTER, waiting_too_long
from shared.exports.tables import IS_STUCK, Export
from taskflow import clock
from taskflow.hosting import Finding
from taskflow.operations import plural


def export_findings(db: Session) -> Iterator[Finding]:
    marked = db.scalar(select(func.count()).where(IS_STUCK, Export.finished_at > clock.now() - STUCK_AFTER))
    waiting = db.scalar(select(func.count()).select_from(Export).where(waiting_too_long()))
    if marked or waiting:
        lost = [f"{plural(marked, 'export lost its', 'exports lost their')} run in the last hour."] if marked else []
        late = [f"{plural(waiting, 'export has', 'exports have')} waited over an hour."] if waiting else []
        cause = " ".join(lost + late)
        remedy = "Check that a worker serves the queue exports and that it is not paused. Owners can ask again."
        yield Finding("exports", "Exports are stuck", cause, remedy, "/exports", urgent=True)
