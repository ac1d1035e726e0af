"""A plugin that tells the tests which start a process from the quick ones, which `make check` runs."""

import os
import subprocess

import pytest

#: A parameter with one of these values makes a test ask for that fixture as it runs.
SERVERS = ("postgres", "redis")
_started = []


def pytest_configure(config):
    initialise = subprocess.Popen.__init__

    def initialise_noted(process, args, *others, **options):
        _started.append(args)
        initialise(process, args, *others, **options)

    subprocess.Popen.__init__ = initialise_noted
    os.register_at_fork(before=lambda: _started.append("a fork"))


def pytest_itemcollected(item):
    if item.path.parent.name == "browser":  # Chromium takes more processor time than any other part
        item.add_marker("slow")
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if "processes" in item.fixturenames or any(isinstance(each, str) and each in SERVERS for each in parameters):
        item.add_marker("processes")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    _started.clear()


@pytest.fixture(scope="session")
def processes():
    """A fixture that starts a process asks for this one, which marks its tests."""


@pytest.fixture(autouse=True)
def _only_marked_tests_start_processes(request):
    """A server counts even if an earlier test has started it."""
    yield
    if (_started or "processes" in request.fixturenames) and not request.node.get_closest_marker("processes"):
        what = _started[0] if _started else "a server"
        pytest.fail(f"This test needs @pytest.mark.processes, since it starts {what}.", pytrace=False)
