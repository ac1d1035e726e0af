"""An export from its request to its deletion."""

import errno
import os
import re
import shutil
import tempfile
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import time_machine
from sqlalchemy import text, update

from shared.exports import copying, pruning, scratch, xlsx_format
from shared.exports.findings import export_findings
from shared.exports.scratch import PREFIX, scratch_folder
from shared.exports.tables import Export
from shared.mail.sending import outbox
from shared.storage import StorageError, storage
from shared.storage.folder import Folder
from shared.storage.owners import this_owner
from taskflow import clock
from taskflow.database import reading, transaction
from taskflow.database.naming import connection_name
from taskflow.jobs.attempt import Attempt
from taskflow.jobs.middleware import process
from taskflow.ledger.retention import prune_runs
from taskflow.worker.inline import run_in_caller
from taskflow.worker.rescue import rescue
from tests.support.ledger import change, claim, run, work_off
from tests.support.mail_server import text_of
from tests.support.people import client, person, task
from tests.support.servers import sqlite_only
from workers.jobs import export as export_job


@pytest.fixture
def api(database):
    ana = person()
    task(ana, "Write the report")
    return client(ana)


def ask(api, *, age=timedelta(), finish=False):
    """Returns the export's id and its run's."""
    export_id = api.post("/api/v1/exports").json["id"]
    with transaction() as db:
        older = update(Export).where(Export.id == export_id).values(created_at=clock.now() - age)
        run_id = db.scalar(older.returning(Export.run_id))
    if finish:
        run_in_caller(run_id)
    return export_id, run_id


def status(api, export_id):
    return api.get(f"/api/v1/exports/{export_id}").json.get("status")


def files():
    return sorted(storage().names("exports"))


def lose(run_id):
    with transaction() as db:
        prune_runs(db, [run_id])


def test_full_disk_fails_the_export_with_no_path_and_a_retry_mends_it(api, taskflow, monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device", "/secret/path")

    export_id, run_id = ask(api)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        work_off()
    gone = api.get(f"/api/v1/exports/{export_id}/download")
    cause = "The storage cannot be written: no space left on device."
    assert (gone.status_code, gone.json, files()) == (410, {"error": f"The export failed. {cause}"}, [])
    assert [(mail["Subject"], cause in text_of(mail)) for mail in outbox] == [("Your export failed", True)]

    taskflow("queue:retry", run_id)
    assert status(api, export_id) == "pending"
    work_off()
    assert (status(api, export_id), len(files())) == ("done", 1)


@pytest.fixture
def snapshots(postgres, monkeypatch):
    """For each stage of an export, the names of the exports' sessions that held a snapshot as it began."""
    seen = {}
    holders = text("SELECT application_name FROM pg_stat_activity WHERE backend_xmin IS NOT NULL")

    def watch(stage, owner, name):
        real = getattr(owner, name)

        def watched(*arguments, **named):
            with reading() as db:
                seen[stage] = [each for each in db.scalars(holders) if each.startswith(f"{connection_name()} export")]
            return real(*arguments, **named)

        monkeypatch.setattr(owner, name, watched)

    watch("reading", copying, "set_local")
    watch("xml", xlsx_format, "rows_as_xml")
    watch("storing", Folder, "write")
    return seen


def test_snapshot_names_its_export_and_ends_before_the_file_is_built_or_stored(snapshots):
    ana = person()
    task(ana)
    for number, kind in enumerate(("csv", "jsonl", "xlsx"), 1):
        client(ana).post("/api/v1/exports", json={"format": kind})
        work_off()
        assert (snapshots["reading"], snapshots["storing"]) == ([f"{connection_name()} export {number}"], [])
    assert snapshots["xml"] == []


def test_export_too_large_for_the_temporary_folder_is_read_as_it_is_stored(snapshots, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    monkeypatch.setattr(copying, "CHUNK", 50)
    api = client(ana := person())
    with transaction():
        titles = [task(ana, f"Task {number}").title for number in range(120)]
    location = api.post("/api/v1/exports", json={"columns": ["title"]}).location
    work_off()
    assert (len(snapshots["storing"]), api.get(f"{location}/download").text.splitlines()[1:]) == (1, titles)


@sqlite_only
def test_internal_error_is_not_shown_to_the_owner(api, monkeypatch):
    monkeypatch.setattr(export_job, "write_file", lambda *_: open("/secret/path"))  # noqa: PTH123, SIM115
    export_id, run_id = ask(api)
    work_off()
    error = api.get(f"/api/v1/exports/{export_id}").json["error"]
    assert error == f"An internal error stopped it (FileNotFoundError). An operator can look it up as run {run_id}."


@sqlite_only
def test_only_a_long_export_is_announced_by_a_link_that_expires(api):
    ask(api, finish=True)
    ask(api, age=timedelta(minutes=5), finish=True)
    work_off()
    [mail] = outbox
    link = re.search(r"/download\S+", text_of(mail))[0]
    stranger = client()

    assert b"Write the report" in stranger.get(link).data
    assert stranger.get(link[:-4] + "AAAA").status_code == 401
    assert stranger.get("/api/v1/me", headers={"Authorization": f"Bearer {link.partition('=')[2]}"}).status_code == 401
    with time_machine.travel(clock.now() + timedelta(days=3)):
        assert stranger.get(link).json["error"].startswith("The link has expired.")


def test_slow_export_is_left_alone_and_a_replaced_attempt_changes_nothing(api, taskflow):
    silent_id, silent_run = ask(api, age=timedelta(hours=2))
    old = Attempt(claim(silent_run), on_end=lambda _: None)
    rescue()
    slow_id, slow_run = ask(api, age=timedelta(hours=2))
    claim(slow_run)
    successor = Attempt(claim(silent_run), on_end=lambda _: None)

    process(old)
    assert (status(api, silent_id), files()) == ("pending", [])
    assert taskflow("exports:detect-stuck") == "Marked 0 stuck exports as failed.\n"
    assert taskflow("exports:prune", "--days", 0) == "Deleted 0 old exports and 0 stuck in pending.\n"
    process(successor)
    work_off()
    assert (status(api, slow_id), status(api, silent_id), len(files()), len(outbox)) == ("pending", "done", 1, 1)


def test_deleting_a_running_export_cancels_it_and_leaves_no_file(api):
    export_id, run_id = ask(api)
    running = Attempt(claim(run_id), on_end=lambda _: None)
    change(run_id, progress=1, progress_of=4)
    assert api.get(f"/api/v1/exports/{export_id}").json["progress"] == 25
    real = export_job.write_file

    def deleted_meanwhile(*arguments):
        assert api.delete(f"/api/v1/exports/{export_id}").status_code == 204
        return real(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export_job, "write_file", deleted_meanwhile)
        process(running)
    work_off()
    assert (run(run_id).state, status(api, export_id), files(), outbox) == ("cancelled", None, [], [])


@sqlite_only
def test_cancelling_its_run_fails_the_export_at_once(api, taskflow):
    export_id, run_id = ask(api)
    taskflow("queue:cancel", run_id)
    assert api.get(f"/api/v1/exports/{export_id}").json["error"] == "An operator cancelled the export."
    work_off()
    assert [mail["Subject"] for mail in outbox] == ["Your export failed"]


def test_detector_marks_orphans_and_only_reports_those_that_wait(api, taskflow):
    orphan, lost_run = ask(api)
    lose(lost_run)
    waiting, waiting_run = ask(api, age=timedelta(hours=2))
    change(waiting_run, run_at=clock.now() - timedelta(hours=2))
    ask(api)

    assert taskflow("exports:detect-stuck").splitlines() == [
        "Marked 1 stuck export as failed.",
        f"These exports have waited over an hour for a worker: {waiting}.",
    ]
    with reading() as db:
        [finding] = export_findings(db)
    assert finding.cause == "1 export lost its run in the last hour. 1 export has waited over an hour."
    assert "it has no run" in api.get(f"/api/v1/exports/{orphan}/download").json["error"]
    assert status(api, waiting) == "pending"


def test_prune_takes_old_stuck_and_stray_and_nothing_else(api, either_storage, taskflow, monkeypatch):
    monkeypatch.setattr(pruning, "BATCH", 2)
    ask(api, age=timedelta(days=8), finish=True)
    storage().delete(files()[0])
    ask(api, age=timedelta(days=8), finish=True)
    lose(ask(api, age=timedelta(hours=2))[1])
    taskflow("exports:detect-stuck")
    lose(ask(api, age=timedelta(hours=2))[1])
    doomed = files()
    recent, _ = ask(api, age=timedelta(days=6), finish=True)
    young, young_run = ask(api)
    lose(young_run)
    live, _ = ask(api, age=timedelta(days=9))
    for name in ("notes.txt", "tasks-1.csv", f"tasks-{live}-{'a' * 16}.by-{this_owner().name}.csv"):
        storage().write(f"exports/{name}", [b"keep"])
    kept = sorted(set(files()) - set(doomed))
    for export_id in (recent, 999):
        storage().write(f"exports/tasks-{export_id}-{'b' * 16}.by-{this_owner().name}.csv", [b"left by a crash"])

    assert taskflow("exports:prune").splitlines() == [
        "Deleted 2 old exports and 2 stuck in pending.",
        "Deleted 2 files that belonged to no export.",
    ]
    assert [each["id"] for each in api.get("/api/v1/exports").json["data"]] == [live, young, recent]
    assert files() == kept


@sqlite_only
def test_prune_carries_on_past_a_file_that_it_cannot_delete(api, taskflow):
    stubborn, _ = ask(api, age=timedelta(days=8), finish=True)
    path = Path("storage/app", files()[0])
    path.unlink()
    path.mkdir()
    ask(api, age=timedelta(days=8), finish=True)
    assert "Deleted 1 old export" in taskflow("exports:prune", code=1)
    assert [each["id"] for each in api.get("/api/v1/exports").json["data"]] == [stubborn]


def test_prune_clears_the_scratch_folders_of_dead_workers_only(taskflow, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(scratch, "NEW_SECONDS", -1)
    with scratch_folder() as in_use:
        (tmp_path / f"{PREFIX}crashed").mkdir()
        taskflow("exports:prune")
        assert list(tmp_path.glob(f"{PREFIX}*")) == [Path(in_use)]
    with pytest.raises(StorageError, match=r"^The worker's disk cannot be written: no space\.$"), scratch_folder():
        raise OSError(errno.ENOSPC, "No space", "/secret/path")
