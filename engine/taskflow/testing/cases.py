"""`ledger` for the test cases of unittest and of Django."""

from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from taskflow.hosting import current_host
from taskflow.testing.ledger import Ledger, fresh_ledger
from taskflow.testing.safeguards import keep_tests_apart, serve


class LedgerMixin:
    """List it before the `TestCase`. Each test then has an empty `self.ledger`, of `self.app` if there is one."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if next(each for each in cls.__mro__ if "_callSetUp" in vars(each)) is not LedgerMixin:
            raise TypeError(f"List LedgerMixin first, as in class {cls.__name__}(LedgerMixin, TestCase).")

    @cached_property
    def ledger(self) -> Ledger:
        case: Any = self
        serve(getattr(case, "app", None))
        folder = Path(case.enterContext(TemporaryDirectory(prefix="taskflow-")))
        fresh: Ledger = case.enterContext(fresh_ledger(current_host(), folder, case.failureException))
        return fresh

    def _callSetUp(self) -> None:
        """Not `setUp`, which may be the one to make the app, and which a subclass need not pass on."""
        keep_tests_apart()
        super()._callSetUp()  # type: ignore[misc]
        _ = self.ledger
