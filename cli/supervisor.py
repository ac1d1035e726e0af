"""Keeping the API, a worker and the beat alive, for `taskflow dev`."""

import os
import signal
import subprocess
import time
from contextlib import suppress

import click
import psutil

from cli.sources import Sources
from taskflow.cli import TASKFLOW

PROCESSES = {
    "API": ["serve", "--workers", "1"],
    "worker": ["queue:work", "--processes", "1", "--worker-shutdown-timeout", "3000"],
    "beat": ["schedule:work"],
}
RESTART_SECONDS = 2
STOP_SECONDS = 10


class Supervisor:
    """Keeps the three processes alive and on the newest code that loads, until a signal comes."""

    def __init__(self) -> None:
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._start_at = dict.fromkeys(PROCESSES, 0.0)
        self._stopping = False
        self._sources = Sources()

    def __enter__(self) -> "Supervisor":
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        return self

    def wait_until_the_jobs_load(self) -> bool:
        """False means that a signal came first."""
        while not self._stopping and not self._sources.renewed():
            time.sleep(0.1)
        return not self._stopping

    def keep_running(self) -> bool:
        if not self._stopping and self._sources.renewed():
            click.echo("The code has changed. Restarting the API, the worker and the beat.")
            self._stop_children()
        for name, arguments in PROCESSES.items():
            child = self._children.get(name)
            if self._stopping or not self._sources.load:
                break  # a process that started now would only fail, again and again
            if child and child.poll() is not None:
                click.echo(f"The {name} exited with code {self._children.pop(name).returncode}. Starting it again.")
                self._start_at[name] = time.monotonic() + RESTART_SECONDS
            elif child is None and time.monotonic() >= self._start_at[name]:
                self._children[name] = subprocess.Popen(
                    [*TASKFLOW, *arguments], env={"LOG_LEVEL": "warning", **os.environ}
                )
        return not self._stopping

    def __exit__(self, *_: object) -> None:
        self._sources.close()
        self._stop_children()

    def _stop_children(self) -> None:
        for child in self._children.values():
            child.terminate()
        deadline = time.monotonic() + STOP_SECONDS
        for child in self._children.values():
            try:
                child.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                stuck = psutil.Process(child.pid)
                for each in (stuck, *stuck.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                child.wait()
        self._children.clear()
