"""A host without a framework, and an extension on top of any host."""

import subprocess
import sys

import pytest
from flask import Flask

from taskflow import BadInput, Host, adopt, load
from taskflow.flask import TaskFlow
from taskflow.hosting import Check, Extension, current_host
from taskflow.migrations import migrate


class Invoices(Extension):
    def checks(self):
        return [Check("invoices", lambda: [("The printer is jammed.", "Open it.")])]


@pytest.mark.parametrize("base", [Host, TaskFlow])
def test_one_extension_fits_any_host(base, taskflow):
    class Shop(Invoices, base):
        pass

    if base is TaskFlow:
        Shop(Flask("shop"))
    else:
        adopt(Shop())
    migrate()
    assert "The printer is jammed." in taskflow("doctor", code=1)


@pytest.mark.parametrize("base", [Host, TaskFlow])
def test_what_is_not_given_stays_as_the_class_has_it(base):
    class Shop(base):
        slow_queues = ("reports",)

    adopt(Shop(modules=["shop.jobs"], dashboard_path="admin/jobs/"))
    host = current_host()
    assert (host.modules, host.slow_queues, host.dashboard_path) == (["shop.jobs"], ("reports",), "/admin/jobs")


def test_module_that_fails_midway_is_explained_every_time(tmp_path, monkeypatch):
    (tmp_path / "halfway.py").write_text("from taskflow import job\n@job('halfway')\ndef first(): pass\n1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    adopt(Host(modules=["halfway"]))
    for _ in range(2):
        with pytest.raises(BadInput, match=r"ZeroDivisionError at .*halfway.py:4"):
            load()


@pytest.mark.processes
def test_host_pays_for_no_library_that_it_does_not_use():
    program = "import sys, taskflow, taskflow.monitoring; print(*{'flask', 'alembic'} & sys.modules.keys(), 'only')"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "only\n"
