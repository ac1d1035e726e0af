"""What holds for every test of a process, whether it has a `ledger` or not."""

import atexit
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import event
from sqlalchemy.orm import Session

from taskflow.database import host_sessions
from taskflow.database.pools import has_only_the_tests_connection
from taskflow.hosting import Host, current_host, under_test
from taskflow.migrations import for_tests

#: The host of the `ledger` that is in use, if one is.
emptied_afterwards: list[Host] = []
may_use_a_shell: set[str] = set()


class _Plugin:
    def before_writing(self, db: Session | None) -> None:
        if emptied_afterwards:
            if db:
                host_sessions.note_bind(db)
        elif current_host().under_test and not has_only_the_tests_connection():
            under_test.refuse_after_the_tests()
            for_tests.make_usable(db)

    def forbids_a_shell(self, entry: str | None) -> bool:
        """A shell command reaches the real world, whatever database the test has."""
        return bool(emptied_afterwards or current_host().under_test) and entry not in may_use_a_shell


def keep_tests_apart(at_the_end: Callable[[Callable[[], None]], object] = atexit.register) -> None:
    """Call it before the app is made. It then needs no key, and reaches no server and no ledger in real use."""
    if Host.test_folder:
        return
    stack = ExitStack()
    at_the_end(stack.close)
    Host.test_folder = Path(stack.enter_context(TemporaryDirectory(prefix="taskflow-")))
    stack.callback(setattr, Host, "test_folder", None)
    stack.callback(for_tests.clean_up_all)
    event.listen(Session, "after_begin", host_sessions.note_begin)
    stack.callback(event.remove, Session, "after_begin", host_sessions.note_begin)
    under_test.plugin = _Plugin()
    stack.callback(setattr, under_test, "plugin", None)


def serve(app: object) -> None:
    """Another test may have made another app since this one was made."""
    if host := getattr(app, "extensions", {}).get("taskflow"):
        host.serve(app)
