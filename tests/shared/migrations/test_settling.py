"""What the first release left open is settled once, whichever versions the database has been through since."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from sqlalchemy import inspect, select, text

from shared.environment.tables import environment
from shared.migrations import export_contents, migrate
from shared.settings import settings
from shared.storage import StorageError, storage
from shared.users.accounts import user_by_email
from taskflow.base.errors import Refused
from taskflow.database import reading, transaction
from taskflow.migrations import pending_migrations
from tests.support.ledger import all_runs, output
from tests.support.people import client
from tests.support.release import BEFORE_0010, SECOND, on_first_release, on_second_release
from tests.support.site import configure

LINE = "TOKEN=hunter2 printenv TOKEN; test -e mended"
ENTRY = f"""
from taskflow.schedule import schedule
schedule.exec({LINE!r}).yearly().after(lambda: print("after"))"""
RUNS = f"""
from shared.queue.inline import run_in_caller
from shared.schedule import operations
{ENTRY.replace("taskflow", "shared")}
run_in_caller(operations.trigger({LINE!r}))
operations.trigger({LINE!r})
operations.pause({LINE!r})
"""
EXPORTS = """
from shared.database import transaction
from shared.users.accounts import UserChanges, update_user
from tests.support.ledger import work_off
from tests.support.people import client, person, task

root, ben, cleo = person("Root", admin=True), person("Ben"), person("Cleo", admin=True)
task(root), task(ben)
for user in (ben, cleo):
    client(user).post("/api/v1/exports")
work_off()
with transaction() as db:
    update_user(db, cleo.id, UserChanges(admin=False))
"""


def download(name, export_id):
    with reading() as db:
        return client(user_by_email(db, f"{name}@example.com")).get(f"/api/v1/exports/{export_id}/download")


@pytest.mark.parametrize(
    ("database", "since"),
    [("sqlite", None), ("postgres", None), ("postgres", SECOND), ("sqlite", BEFORE_0010)],
    indirect=["database"],
)
@pytest.mark.slow
def test_runs_hooks_and_exports_open_whole(empty_database, site, since):
    on_first_release(EXPORTS + RUNS)
    if since:
        on_second_release("print(0)", since)
    Path("theirs.py").write_text(ENTRY + '.name("backup")')
    Path("mended").touch()
    failed, queued, work = 3, 5, ["queue:work", "--stop-when-empty"]
    for words in (["migrate"], work, ["queue:retry", failed], work):
        result = site.run("taskflow", *words, TASKFLOW_MODULES="theirs")
        assert result.returncode == 0, result.stderr

    assert [output(each) for each in (failed, queued)] == ["***\n"] * 2
    assert [output(each.id) for each in all_runs(job="schedule:after")] == ["after\n"] * 3
    with reading() as db:
        assert db.scalars(text("SELECT id FROM exports WHERE needs_admin IS NULL")).all() == []
        assert "unreminded_from" not in [each["name"] for each in inspect(db.connection()).get_columns("users")]
    assert (download("ben", 1).status_code, download("cleo", 2).status_code) == (200, 410)


def test_command_moves_an_entrys_history_to_the_name_that_it_has_been_given(site):
    configure(DATABASE_URL="sqlite:///old.db")
    on_first_release(RUNS)
    Path("theirs.py").write_text(ENTRY + '.name("backup")')
    assert site.run("taskflow", "migrate", TASKFLOW_MODULES="theirs").returncode == 0
    assert {each.schedule for each in all_runs(job="schedule:exec")} == {"backup"}


@pytest.mark.processes
def test_storage_that_is_away_stops_the_upgrade_and_missing_files_do_not(monkeypatch):
    def away(*_):
        raise StorageError("The storage cannot be read.")

    configure(DATABASE_URL="sqlite:///old.db")
    on_first_release(EXPORTS)
    before = pending_migrations()
    with monkeypatch.context() as patch:
        patch.setattr(storage(), "size", away)
        with pytest.raises(Refused, match="must be read for the upgrade"):
            migrate()
    assert pending_migrations() == before

    files = Path(settings().storage_url, "exports")
    shutil.move(files, "aside")
    with monkeypatch.context() as patch:
        patch.setattr(export_contents, "settings", lambda: SimpleNamespace(deployed=True))
        with pytest.raises(Refused, match="finds none"):
            migrate()
    assert pending_migrations() == before
    migrate()
    assert "file is gone" in download("ben", 1).json["error"]
    shutil.move("aside", files)
    assert download("cleo", 2).status_code == 410


@pytest.mark.parametrize("since", [SECOND, BEFORE_0010])
@pytest.mark.processes
def test_doubt_whether_it_is_deployed_is_recorded_and_outlasts_the_accounts(taskflow, since):
    Path("storage/taskflow.db").unlink()
    on_first_release("from tests.support.people import person\nperson()", APP_ENV="local")
    on_second_release("print(0)", since, APP_ENV="local")
    migrate()
    with transaction() as db:
        assert db.scalars(select(environment.c.deployed)).all() == [None]
        db.execute(text("UPDATE users SET email = 'demo1@example.com'"))
    assert "db:mark-local" in taskflow("migrate:fresh", code=1)
