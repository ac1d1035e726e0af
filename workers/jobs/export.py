from datetime import timedelta
from typing import Any

from sqlalchemy.orm import Session

from shared.errors import TooMany
from shared.exports.access import WITHHELD, NewExport, accept_export, is_withheld
from shared.exports.files import discard, write_file
from shared.exports.layout import Layout
from shared.exports.links import DOWNLOAD_LASTS, download_token
from shared.exports.rows import EXPORT_SECONDS
from shared.exports.schedules import pending_export_of
from shared.exports.tables import DONE, PENDING, Export, ExportSchedule
from shared.exports.transitions import mark_done, mark_failed, mark_pending
from shared.mail.sending import PATIENT, render, send
from shared.settings import settings
from shared.storage import StorageError
from shared.users.tables import User
from taskflow import Interrupted, RunFailed, Skip, clock, current_run, job
from taskflow.database import reading
from taskflow.operations import lock_run, plural

#: After this long, the owner has probably stopped watching, and gets a mail.
LONG = timedelta(seconds=30)


# Two at a time for each user, so that one user's pile leaves room for everyone else's single export.
@job(
    "exports:build",
    queue="exports",
    concurrency=2,
    concurrency_key="user_id",
    hook_queue="default",
    timeout=EXPORT_SECONDS,
    internal=True,
)
def build(export_id: int, user_id: int) -> None:
    run = current_run()
    with reading() as db:
        export, owner = db.get(Export, export_id), db.get_one(User, user_id)
    if export is None or export.status == DONE:
        raise Skip("The export has been deleted, or is done already.")
    file, rows = write_file(export, owner, lambda done, total: run.progress(done, of=total))
    print(f"Wrote {plural(rows, 'row')} to {file}.")
    try:
        with run.completing() as db:
            lock_run(db, run.id)
            # As the owner was when the rows were chosen, whatever has become of them since.
            if not mark_done(db, export_id, file, rows, needs_admin=owner.admin):
                raise Skip("The export has been deleted.")
            if export.notify or clock.now() - export.created_at > LONG:
                notify.dispatch(export_id)
    except (Interrupted, Skip):
        _discard_unless_recorded(export_id, file)
        raise


@build.on_failure
def fail(error: RunFailed, export_id: int) -> None:
    with current_run().completing() as db:
        if mark_failed(db, export_id, _cause(error)):
            notify.dispatch(export_id)


@build.on_retry
def reopen(db: Session, export_id: int) -> None:
    mark_pending(db, export_id)


@build.on_cancel
def abandon(db: Session, export_id: int) -> None:
    if mark_failed(db, export_id, "An operator cancelled the export."):
        notify.dispatch(export_id)


@job("exports:recur", internal=True)
def recur(schedule_id: int) -> None:
    """Ask for a recurring export, as its owner would now."""
    with current_run().completing() as db:
        if (schedule := db.get(ExportSchedule, schedule_id)) is None:
            raise Skip("The recurring export has been deleted.")
        if not (owner := db.get_one(User, schedule.user_id)).active:
            raise Skip("Its owner is deactivated.")
        if earlier := pending_export_of(db, schedule):
            raise Skip(f"Its last export, {earlier}, is still pending.")
        try:
            export = accept_export(db, owner, NewExport(**schedule.export))
        except TooMany:
            raise Skip("Its owner has too many exports pending.") from None
        export.schedule_id, export.run_id = schedule.id, build.dispatch(export.id, owner.id)
        print(f"Asked for export {export.id}.")


@job("exports:mail-owner", queue="mail", internal=True, **PATIENT)
def notify(export_id: int) -> None:
    with reading() as db:
        export = db.get(Export, export_id)
        owner = db.get(User, export.user_id) if export else None
        schedule = db.get(ExportSchedule, export.schedule_id) if export and export.schedule_id else None
    if export is None or owner is None or export.status == PENDING or not owner.active:
        raise Skip("By now the export is deleted or being retried, or its owner is deactivated.")
    link = f"{settings().app_url}/download?token={download_token(owner, export)}"
    until = min(clock.now() + DOWNLOAD_LASTS, export.expires_at).astimezone(clock.parse_zone(owner.timezone))
    # One mail for each time that the export ends, even if a retry leaves two runs to announce the same end.
    series = f"{export.id} {export.finished_at}"
    error = WITHHELD if is_withheld(export, owner) else export.error
    about: dict[str, Any] = {
        "export": export,
        "schedule": schedule,
        "zone": Layout(**export.layout).timezone,
        "error": error,
    }
    send(render("export", to=owner, series=series, link=link, until=f"{until:%Y-%m-%d %H:%M}", **about))


def _discard_unless_recorded(export_id: int, file: str) -> None:
    """An interruption can arrive just after the commit, so the row has the last word."""
    with reading() as db:
        export = db.get(Export, export_id)
    if export is None or export.file != file:
        discard(file)


def _cause(error: RunFailed) -> str:
    """What the owner is told. Other exceptions' text, and the names of workers, are for operators."""
    if error.reason == StorageError.__name__ and error.message:
        return error.message
    if error.cause == "timeout":
        return error.reason
    what = "Its worker was lost" if error.cause == "lost" else f"An internal error stopped it ({error.reason})"
    return f"{what}. An operator can look it up as run {error.run_id}."
