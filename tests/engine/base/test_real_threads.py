import importlib
import sys
from pathlib import Path

import pytest

from taskflow import enter_process


@pytest.mark.parametrize(
    ("package", "module", "function"),
    [("eventlet", "patcher", "monkey_patch"), ("psycogreen", "gevent", "patch_psycopg")],
)
def test_library_that_the_app_imports_later_cannot_patch(package, module, function, monkeypatch, request):
    """Each stand-in is laid out as the real one is."""
    Path(package).mkdir()
    Path(package, "__init__.py").write_text(f"from {package}.{module} import {function}")
    Path(package, f"{module}.py").write_text(f"def {function}(**_): raise AssertionError('patched')")
    monkeypatch.syspath_prepend(Path.cwd())
    request.addfinalizer(lambda: [sys.modules.pop(each, None) for each in (package, f"{package}.{module}")])

    enter_process()
    assert getattr(importlib.import_module(package), function)(thread=True) is False
