import os
import stat
from pathlib import Path

import pytest

from shared.migrations import migrate
from tests.support.people import person
from tests.support.release import on_first_release
from tests.support.site import configure

FILES = ["taskflow.db", "taskflow.db-migrate", "taskflow.db-shm", "taskflow.db-wal"]


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in (Path(folder), *Path(folder).iterdir())}


def test_new_database_is_closed_to_other_users():
    configure(DATABASE_URL="sqlite:///data/taskflow.db")
    migrate()
    person()
    assert modes("data") == {"data": 0o700} | dict.fromkeys(FILES, 0o600)


@pytest.mark.processes
@pytest.mark.parametrize("folder", ["storage", "data"])
def test_files_that_the_first_release_left_are_closed_too(folder):
    Path("storage/taskflow.db").unlink()
    Path("storage").chmod(0o755)
    configure(DATABASE_URL=f"sqlite:///{folder}/taskflow.db")
    crash = "from shared.seeding import seed\nimport os\nseed(1, 0)\nos._exit(0)"
    on_first_release(crash, APP_ENV="local")
    assert modes(folder) == {folder: 0o755} | dict.fromkeys(FILES, 0o644)
    migrate()
    person()
    assert modes(folder) == {folder: 0o700} | dict.fromkeys(FILES, 0o600)


def test_folder_with_other_things_and_a_group_that_writes_keep_their_rights():
    Path("shared-folder").mkdir()
    Path("shared-folder/notes").touch()
    Path("shared-folder/taskflow.db").touch()
    Path("shared-folder/taskflow.db").chmod(0o664)
    configure(DATABASE_URL="sqlite:///shared-folder/taskflow.db")
    migrate()
    found = modes("shared-folder")
    assert (found["shared-folder"], found["notes"], found["taskflow.db"]) == (0o755, 0o644, 0o660)
