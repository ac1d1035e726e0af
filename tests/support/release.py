"""The released versions, taken from this repository's history, for tests of what they stored."""

import io
import json
import subprocess
import sys
import tarfile
import tempfile
import textwrap
from contextlib import closing
from functools import cache
from pathlib import Path

from shared.environment.guard import guard_lifted, mark_local
from taskflow.database.pools import Pool
from tests.support.site import ROOT, Site

FIRST, SECOND = "2d85542", "b9c778b"
#: The last commit whose service stops at migration 0009.
BEFORE_0010 = "82a4bea"
_START = "from shared.migrations import migrate\nfrom workers.loading import load\nload()\nmigrate()\n"


@cache
def release_folder(commit=FIRST):
    """Its source. All processes share it, so that it is compiled once. It appears whole or not at all."""
    if not (folder := ROOT / ".pytest_cache/releases" / commit).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True).stdout
        with (
            tempfile.TemporaryDirectory(dir=folder.parent) as aside,
            tarfile.open(fileobj=io.BytesIO(archive)) as files,
        ):
            files.extractall(unpacked := Path(aside, commit), filter="data")
            try:
                unpacked.rename(folder)
            except OSError:
                if not folder.exists():  # else another process was quicker
                    raise
    return folder


def with_moved_imports(source):
    """What the first release's users wrote, after the changelog's steps."""
    moved = {"queue": "taskflow", "database": "taskflow.database", "keys": "taskflow.hosting.keys"}
    for old, new in moved.items():
        source = source.replace(f"shared.{old}", new)
    return source


def on_second_release(script, commit=SECOND, **variables):
    """As `on_first_release`, with the code of 0.2.0. The last line that the script prints is returned, read as JSON."""
    folder = release_folder(commit)
    program = _START + textwrap.dedent(script)
    result = Site().run(sys.executable, "-c", program, PYTHONPATH=f"{folder}:{folder}/engine", **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def on_first_release(script, **variables):
    """Migrate and then run the script, with that release's code and this process's settings. Returns its output.

    Point DATABASE_URL at an empty database first. It is then marked as local, unless APP_ENV is given.
    """
    program = _START + textwrap.dedent(script)
    result = Site().run(sys.executable, "-c", program, PYTHONPATH=release_folder(), **variables)
    assert result.returncode == 0, result.stderr
    if "APP_ENV" not in variables:
        with guard_lifted(), closing(Pool()) as pool, pool.writer.begin() as connection:
            mark_local(connection)
    return result.stdout
