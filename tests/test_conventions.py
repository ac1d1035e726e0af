"""The rules that the tests themselves keep."""

import ast
import re
import sys
from pathlib import Path

from tests.support.site import ROOT

TESTS = ROOT / "tests"
_BY_NAME = re.compile(r"(\w+\.)*(setattr|delattr|patch|patch\.dict|patch\.multiple)\(f?['\"]\w+\.")
TIERS = """
import os, subprocess, pytest

@pytest.fixture(scope="session")
def server(processes):
    subprocess.run(["true"])

def test_quick(): pass
def test_with_a_server(server): pass
def test_late_server(request): request.getfixturevalue("server")
def test_program(): subprocess.run(["true"])
def test_fork(): os.waitpid(os.fork() or os._exit(0), 0)

@pytest.mark.processes
def test_marked(): subprocess.run(["true"])
"""


def patches_by_name(source):
    """Their line numbers."""
    if not re.search(r"""(attr|patch|dict|multiple)\(\s*f?['"]\w+\.""", source):  # parsing every file is slow
        return []
    calls = (each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.Call))
    return sorted(each.lineno for each in calls if _BY_NAME.match(ast.unparse(each)))


def test_nothing_is_patched_by_dotted_name():
    """Pass the fake in, or else patch the imported object: then a move breaks at import, and a search finds it."""
    refused = 'monkeypatch.setattr("a.b", 1)\nmock.patch(f"a.{b}")\npatch(\n"a.b")\n'
    assert patches_by_name(refused + 'monkeypatch.setattr(a, "b", 1)\napi.patch("/a.b")') == [1, 2, 3]
    assert [f"{file}:{line}" for file in TESTS.rglob("*.py") for line in patches_by_name(file.read_text())] == []


def test_each_folder_of_tests_is_named_for_one_of_the_source():
    folders = {file.parent.relative_to(TESTS).as_posix() for file in TESTS.rglob("test_*.py")}
    mirrored = {re.sub("^engine", "engine/taskflow", each) for each in folders - {"acceptance", "browser"}}
    sources = {each: (ROOT / each / "__init__.py", ROOT / f"{each}.py") for each in mirrored - {"."}}
    assert [each for each, either in sources.items() if not any(map(Path.exists, either))] == []


def test_test_that_starts_a_process_is_marked_by_its_fixture_or_fails(site):
    Path("test_tiers.py").write_text(TIERS)
    Path("pytest.ini").write_text("[pytest]\nmarkers = processes\naddopts = -p tests.support.tiers -rpE")

    def outcomes(*flags):
        printed = site.run(sys.executable, "-m", "pytest", *flags).stdout
        return dict(each[::-1] for each in re.findall(r"^(PASSED|ERROR) \S+::test_(\w+)", printed, re.MULTILINE))

    assert outcomes("-m", "processes") == {"with_a_server": "PASSED", "marked": "PASSED"}
    passed = dict.fromkeys(["quick", "with_a_server", "marked"], "PASSED")
    assert outcomes() == passed | dict.fromkeys(["late_server", "program", "fork"], "ERROR")
