from contextlib import ExitStack

import pytest

from taskflow.hosting import settings
from tests.support.django_project import database_of, in_this_process


@pytest.fixture
def make_project():
    """On the test's database. `default` has more for that item of DATABASES, and the rest are settings."""
    with ExitStack() as stack:
        yield lambda default=None, **changed: stack.enter_context(
            in_this_process(database_of(settings().database_url, **default or {}), **changed)
        )


@pytest.fixture
def shop(database, make_project):
    return make_project()
