"""What the engine needs to know of an app's tests, whose database may be a real one that nothing had used yet."""

import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Protocol

from sqlalchemy.orm import Session

from taskflow.base.errors import Refused
from taskflow.base.seams import Seam

#: The `request_id` of their runs. A mark on the whole database would outlive the tests, and cover later real use.
OF_A_TEST = "taskflow.testing"


class Plugin(Protocol):
    def before_writing(self, db: Session | None) -> None:
        """Given the host's session, or None for a transaction of TaskFlow's own."""

    def forbids_a_shell(self, entry: str | None) -> bool: ...


#: `taskflow.testing` hands itself down for as long as the tests run.
plugin: Plugin | None = None
keep_tests_apart: Seam[Callable[[], None]] = Seam()
_noticed = False


def is_turned_off() -> bool:
    """For tests that start real workers."""
    return os.environ.get("TASKFLOW_TESTING", "").strip().lower() == "off"


def notice_unittest() -> None:
    """It has no plugins. But it imports the tests and calls them, so it is among the callers as their app is made."""
    global _noticed
    if plugin is None and not is_turned_off() and _is_called_by_unittest(sys._getframe()):
        keep_tests_apart.call()
        _noticed = True


def refuse_after_the_tests() -> None:
    """A program may test itself and then go on to its real work, whose runs would be thrown away with the tests'."""
    if _noticed and not any(map(_is_called_by_unittest, sys._current_frames().values())):
        raise Refused(
            "TaskFlow was set up by this process's tests, which have ended, so no worker would execute this. "
            "Run the tests in a process of their own."
        )


def _is_called_by_unittest(frame: FrameType) -> bool:
    return any(
        each.f_globals.get("__name__") in ("unittest.loader", "unittest.suite") or _is_a_test_script(each)
        for each, _ in traceback.walk_stack(frame)
    )


def _is_a_test_script(frame: FrameType) -> bool:
    """As in `python test_shop.py`, which imports the app before it starts unittest."""
    return (
        frame.f_globals.get("__name__") == "__main__"
        and "unittest" in frame.f_code.co_names
        and bool(re.fullmatch(r"tests?(_.*)?|.*_tests?", Path(frame.f_code.co_filename).stem))
    )
