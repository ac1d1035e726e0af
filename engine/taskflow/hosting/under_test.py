"""What the engine needs to know of an app's tests, whose database may be a real one that nothing had used yet."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import Protocol

from sqlalchemy.orm import Session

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


def is_turned_off() -> bool:
    """For tests that start real workers."""
    return os.environ.get("TASKFLOW_TESTING", "").strip().lower() == "off"


def is_run_by_unittest() -> bool:
    """It has no plugins. But it imports the tests and calls them, so it is among the callers as their app is made."""
    if "unittest" not in sys.modules or is_turned_off():
        return False
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return any(each in ("unittest.loader", "unittest.suite") for each in callers)
