"""`ledger` for the test cases of unittest and of Django."""

from functools import cached_property
from typing import Any

from taskflow.database.pools import has_only_the_tests_connection
from taskflow.hosting import Host, current_host
from taskflow.hosting.current import adopted_host
from taskflow.migrations import for_tests
from taskflow.testing.ledger import Ledger, fresh_ledger
from taskflow.testing.safeguards import keep_tests_apart, serve


class LedgerMixin:
    """List it before the `TestCase`. Each test then has its own `self.ledger`, of `self.app` if there is one."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if next(each for each in cls.__mro__ if "_callSetUp" in vars(each)) is not LedgerMixin:
            raise TypeError(f"List LedgerMixin first, as in class {cls.__name__}(LedgerMixin, TestCase).")

    @cached_property
    def ledger(self) -> Ledger:
        case: Any = self
        serve(getattr(case, "app", None))
        assert Host.test_folder
        made = fresh_ledger(current_host(), Host.test_folder, case.failureException, keep=True)
        fresh: Ledger = case.enterContext(made)
        return fresh

    def _callSetUp(self) -> None:
        """Not `setUp`, which may be the one to make the app, and which a subclass need not pass on."""
        keep_tests_apart()
        for_tests.start_afresh()
        if adopted_host() and has_only_the_tests_connection():  # then no `setUp` can choose another database
            _ = self.ledger
        super()._callSetUp()  # type: ignore[misc]
        _ = self.ledger
