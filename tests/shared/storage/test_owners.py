"""Installations that share a storage, and users that share a host."""

import os
import sqlite3
import stat
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
import time_machine
from sqlalchemy import make_url, select

from shared.exports.pruning import prune_exports
from shared.exports.scratch import scratch_folder
from shared.mail.history import prune_deliveries
from shared.mail.sending import render, send
from shared.migrations import migrate
from shared.settings import settings
from shared.storage import StorageError, storage
from shared.storage.output import write_output
from shared.storage.owners import owner_name
from shared.users.tables import User
from taskflow import clock
from taskflow.database import reading
from tests.support.ledger import work_off
from tests.support.people import client, person
from tests.support.production import deploy
from tests.support.release import on_first_release
from tests.support.servers import sqlite_only
from tests.support.site import configure

FIRST_RELEASE = """
    from shared.mail.sending import render, send
    from shared.storage import storage
    from tests.support.ledger import work_off
    from tests.support.people import client, person
    api = client(person())
    for _ in range(2):
        api.post("/api/v1/exports")
    work_off()
    send(render("welcome", to="ana@example.com"))
    storage().append("logs/out.log", b"output")
"""


@pytest.fixture(autouse=True)
def usual_umask_and_caught_mail(installation):
    before = os.umask(0o022)
    configure(MAIL_URL=None)
    yield
    os.umask(before)


@pytest.fixture
def copy_of_database(database, request):
    def copy():
        url = make_url(settings().database_url)
        configure()
        if database == "postgres":
            server = request.getfixturevalue("postgres")
            return server.url(server.new_database(url.database))
        with closing(sqlite3.connect(url.database)) as source, closing(sqlite3.connect("copy.db")) as target:
            source.backup(target)
        return "sqlite:///copy.db"

    return copy


@contextmanager
def using(url):
    before = settings().database_url
    configure(DATABASE_URL=url)
    yield
    configure(DATABASE_URL=before)


def ana():
    with reading() as db:
        found = db.scalar(select(User))
    return client(found or person())


def make_files():
    for _ in range(2):
        ana().post("/api/v1/exports")
    work_off()
    send(render("welcome", to="ana@example.com"))


def delete_everything():
    assert ana().delete("/api/v1/exports/1").status_code == 204
    prune_exports(0)
    prune_deliveries(days=-1)


def files():
    return {*storage().names("exports"), *storage().names("mail")}


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_prune_leaves_another_installations_exports(either_storage):
    make_files()
    theirs = files()
    with using("sqlite:///other.db"):
        migrate()
        make_files()
        delete_everything()
    assert files() == theirs


def test_copy_of_the_database_deletes_none_of_the_originals_files(copy_of_database):
    make_files()
    copy = copy_of_database()
    make_files()
    theirs = files()
    with using(copy):
        make_files()
        delete_everything()
    assert files() == theirs
    delete_everything()
    assert files() == set()


def test_clone_of_the_whole_host_is_told_apart_by_its_address():
    names = set()
    for site in ("https://example.com", "https://staging.example.com"):
        needed = {"DATABASE_URL": settings().database_url, "STORAGE_URL": "files", "MAIL_FROM": "a@example.com"}
        configure(APP_ENV="production", APP_URL=site, MAIL_URL="memory://", **needed)
        with reading() as db:
            names.add(owner_name(db.connection()))
    assert len(names) == 2


@sqlite_only
@pytest.mark.parametrize("original_lives", [True, False])
def test_moved_database_inherits_its_files_once_the_original_has_gone(copy_of_database, original_lives):
    make_files()
    theirs, copy = files(), copy_of_database()
    with using(copy):
        delete_everything()
    with time_machine.travel(clock.now() + timedelta(days=31)):
        if original_lives:
            prune_deliveries(days=365)
        with using(copy):
            prune_exports(7)
            prune_deliveries(days=30)
    assert files() == (theirs if original_lives else set())


def test_output_file_carries_on_under_a_new_address():
    deploy()
    for site in ("http://example.com", "https://example.com", "https://example.org"):
        configure(APP_URL=site, MAIL_URL="memory://")
        write_output("out", [b"a"], append=True)
    assert storage().read("out") == b"aaa"


def test_moved_database_takes_over_its_own_files_when_told_to(copy_of_database, either_storage, taskflow):
    make_files()
    write_output("out", [b"before "], append=True)
    with using("sqlite:///other.db"):
        migrate()
        write_output("theirs", [b"theirs"], append=True)
        assert "no other owner" in taskflow("storage:take-over", "--yes", code=1)
    with using(copy_of_database()):
        with pytest.raises(StorageError, match="storage:take-over"):
            write_output("out", [b"refused"], append=True)
        taskflow("storage:take-over", "--yes")
        write_output("out", [b"after"], append=True)
        with pytest.raises(StorageError, match="Another installation"):
            write_output("theirs", [b"refused"], append=True)
        delete_everything()
    assert (storage().read("out"), files()) == (b"before after", set())


@pytest.mark.processes
def test_first_releases_files_download_and_go_with_their_own_rows_only(empty_database, copy_of_database):
    on_first_release(FIRST_RELEASE)
    migrate()
    foreign = f"exports/tasks-9-{'a' * 16}.csv"
    storage().write(foreign, [b"from another installation that runs the first release"])
    everything = files()
    assert len(everything) == 4
    with using(copy_of_database()):
        delete_everything()
    assert files() == everything
    assert b"id,title" in ana().get("/api/v1/exports/2/download").data
    delete_everything()
    assert files() == {foreign}


def test_other_users_can_read_no_file_or_folder():
    make_files()
    storage().append("logs/a/all.log", [b"a"])
    storage().replace("logs/b/last.log", [b"b"])
    with scratch_folder() as scratch:
        made = [scratch, "storage/app", *Path("storage/app").rglob("*")]
        assert {mode(each) for each in made} == {0o600, 0o700}


@pytest.mark.processes
def test_what_the_first_release_left_is_closed_to_other_users(empty_database):
    on_first_release(FIRST_RELEASE)
    assert mode("storage/app") == 0o755
    left = [Path("storage/app", each) for each in (".", "exports", "mail", *files())]
    assert {mode(each) for each in left} == {0o600, 0o700}


def test_folder_that_is_shared_with_a_group_stays_so():
    Path("files").mkdir()
    Path("files").chmod(0o2775)
    configure(STORAGE_URL="files")
    storage().write("exports/file", [b"a"])
    assert [mode(each) for each in ("files", "files/exports", "files/exports/file")] == [0o2770, 0o2770, 0o660]
