"""What TaskFlow's own processes need of their machine: room for open files, and a folder for temporary ones."""

import os
import resource
import sys
import tempfile

from taskflow.base.errors import Refused

#: More would slow those of a job's programs that close every possible descriptor. macOS may refuse more than its own.
OPEN_FILES = 10_240 if sys.platform == "darwin" else 65_536
#: A container can write there even if its root is read-only.
SHARED_MEMORY = "/dev/shm"


def allow_open_files() -> None:
    """The usual soft limit of 1,024 is there for programs that use `select`. Others are meant to raise it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def provide_temporary_folder() -> None:
    """Through TMPDIR, which SQLite and a job's programs read too."""
    if not has_temporary_folder() and os.access(SHARED_MEMORY, os.W_OK):
        os.environ["TMPDIR"] = SHARED_MEMORY


def require_temporary_folder() -> None:
    if not has_temporary_folder():
        raise Refused("There is no folder in which temporary files can be written. Set TMPDIR to one.")


def has_temporary_folder() -> bool:
    chosen = tempfile.tempdir
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        return False
    finally:
        tempfile.tempdir = chosen  # it keeps its first answer, and the app may yet set TMPDIR
    return True
