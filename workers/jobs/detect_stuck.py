from sqlalchemy import select

from shared.exports.stuck import BATCH, find_orphans, waiting_too_long
from shared.exports.tables import Export
from shared.exports.transitions import mark_failed
from taskflow import job
from taskflow.database import reading, transaction
from taskflow.operations import plural
from workers.jobs.export import notify


@job("exports:detect-stuck")
def detect_stuck() -> None:
    """Fail the pending exports that have no live run, and report those that wait for a worker."""
    marked = after = 0
    while True:
        with transaction() as db:
            orphans = find_orphans(db, after)
            for export_id, cause in orphans:
                if mark_failed(db, export_id, cause, stuck=True):
                    notify.dispatch(export_id)
                    marked += 1
        if not orphans:
            break
        after = orphans[-1][0]
    print(f"Marked {plural(marked, 'stuck export')} as failed.")
    with reading() as db:
        waiting = db.scalars(select(Export.id).where(waiting_too_long()).order_by(Export.id).limit(BATCH)).all()
    if waiting:
        print(f"These exports have waited over an hour for a worker: {', '.join(map(str, waiting))}.")
