"""Noticing that the code of a job or an entry has changed, and whether it still loads, for `taskflow dev`."""

import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import click

import workers
from shared.settings import settings
from taskflow.hosting.logs import printable
from workers.host import USER_PACKAGE

#: For each file, when it was written and its size.
Stamps = dict[Path, tuple[int, int]]


class Sources:
    """Tries each new state of the files in a process apart, so that a broken one stops nothing that runs."""

    def __init__(self) -> None:
        self._paths = {Path(workers.__file__).parent}
        for module in (USER_PACKAGE, *settings().modules):
            self._paths.update(_places_of(module))
        self._seen = self._stamps()
        self._untried = True
        self._trial: _Trial | None = None
        self._problem: str | None = None
        #: Whether the files are known to load as they are now.
        self.load = False

    def renewed(self) -> bool:
        """Call it a few times a second. True once for each new state of the files that loads."""
        if (stamps := self._stamps()) != self._seen:
            for path, _ in stamps.items() - self._seen.items():
                _drop_bytecode(path)
            self.close()
            # The trial waits for the next call, since an editor or a checkout may not have finished.
            self._seen, self._untried, self.load = stamps, True, False
        elif self._untried:
            self._trial, self._untried = _Trial(), False
        elif self._trial and self._trial.process.poll() is not None:
            self._learn(self._trial)
            self.close()
            return self.load
        return False

    def close(self) -> None:
        if self._trial:
            self._trial.close()
        self._trial = None

    def _learn(self, trial: "_Trial") -> None:
        problem, paths = trial.result()
        self._paths.update(paths)
        # A file that was written during the trial is left out, so that it counts as changed.
        during = range(trial.began, time.time_ns())
        self._seen = {path: stamp for path, stamp in self._stamps().items() if stamp[0] not in during} | self._seen
        if problem and problem != self._problem:
            click.echo(f"Error: {printable(problem)}\nNothing is started or restarted until that is mended.", err=True)
        self._problem, self.load = problem, problem is None

    def _stamps(self) -> Stamps:
        stamps = {}
        for path in self._paths:
            for file in _python_files(path):
                with suppress(OSError):
                    status = file.stat()
                    stamps[file] = (status.st_mtime_ns, status.st_size)
        return stamps


class _Trial:
    def __init__(self) -> None:
        self.began = time.time_ns()
        self._folder = tempfile.TemporaryDirectory()
        self._report = Path(self._folder.name, "report.json")
        nowhere = subprocess.DEVNULL
        command = [sys.executable, "-P", "-m", "cli.trial_load", str(self._report)]
        self.process = subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere)

    def result(self) -> tuple[str | None, list[Path]]:
        """What is wrong, if anything, and the paths on which that depends."""
        try:
            report = json.loads(self._report.read_text())
        except (OSError, ValueError):
            return f"Loading the jobs ended the process, with code {self.process.returncode}.", []
        wanted = [place for module in report["wanted"] for place in _places_of(module)]
        return report["problem"], [*map(Path, report["files"]), *wanted]

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()


def _places_of(module: str) -> Iterator[Path]:
    """Wherever it is or may appear, as a file or as a package."""
    if all(parts := module.split(".")):
        for folder in (".", *sys.path):
            yield (package := Path(folder, *parts).absolute())
            yield Path(f"{package}.py")


def _python_files(path: Path) -> list[Path]:
    if path.suffix == ".py":
        return [path]
    try:
        return [file for file in path.rglob("*.py") if not file.name.startswith(".")]  # an editor's lock
    except OSError:  # a folder went while it was being read
        return []


def _drop_bytecode(path: Path) -> None:
    """Python would trust it after a second change within one second that keeps the file's size."""
    with suppress(OSError):
        Path(importlib.util.cache_from_source(str(path))).unlink()
