"""A pytest plugin, with one fixture: `ledger`."""

from collections.abc import Iterator
from contextlib import suppress

import pytest

from taskflow.database.pools import has_only_the_tests_connection
from taskflow.hosting import current_host
from taskflow.hosting.under_test import is_turned_off
from taskflow.migrations import for_tests
from taskflow.testing.ledger import Ledger, fresh_ledger
from taskflow.testing.safeguards import emptied_afterwards, keep_tests_apart, serve


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest can make an app, so that tests without `ledger` are kept apart too."""
    if not is_turned_off():
        keep_tests_apart(early_config.add_cleanup)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    for_tests.check_again()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    if not emptied_afterwards:
        serve(getattr(item, "funcargs", {}).get("app"))


@pytest.fixture
def ledger(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Ledger]:
    """An empty ledger, of the app that the fixture `app` makes if there is one."""
    with suppress(pytest.FixtureLookupError):
        serve(request.getfixturevalue("app"))
    if has_only_the_tests_connection() and request.config.pluginmanager.has_plugin("django"):
        request.getfixturevalue("db")
    with fresh_ledger(current_host(), tmp_path_factory.mktemp("taskflow"), _fail) as fresh:
        yield fresh


def _fail(message: str) -> BaseException:
    return pytest.fail.Exception(message, pytrace=False)
