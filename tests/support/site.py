"""An installation made of real processes, which get this process's environment and working folder."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx

from shared import settings
from shared.mail import sending, smtp
from taskflow import adopt
from taskflow.database import reading
from taskflow.ledger.leases import BEAT, WORKER, live_processes
from taskflow.ledger.messages.publisher import flush_publisher
from tests.support.forking import BIN, Popen
from tests.support.waiting import free_port, wait_for
from workers.host import service

ROOT = Path(__file__).parents[2]
STARTUP = Path(__file__).with_name("startup")
_PYTHON = {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": None}


def configure(**variables):
    """Set variables, or remove them with None, and have this process read its settings anew."""
    flush_publisher()
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = str(value)
    for cached in (settings.settings, smtp.server):
        cached.cache_clear()
    adopt(service)
    sending.outbox.clear()


class Process(Popen):
    """The leader of a process group of its own, with its output in a file."""

    def __init__(self, command, log, env):
        self.log_path = log
        with log.open("wb") as file:
            super().__init__(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env, process_group=0)

    @property
    def log(self):
        return self.log_path.read_text()

    def signal_group(self, number=signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)


class Site:
    def __init__(self):
        self.processes = []
        self.folder = Path.cwd()

    def environment(self, **variables):
        path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        folders = filter(None, (variables.pop("PYTHONPATH", ROOT), os.environ.get("PYTHONPATH")))
        merged = {**os.environ, "PATH": path, "PYTHONPATH": os.pathsep.join(map(str, folders)), **_PYTHON, **variables}
        return {name: str(value) for name, value in merged.items() if value is not None}

    def start(self, *command, **variables):
        log = self.folder / f"{len(self.processes)}-{Path(command[0]).name}.log"
        self.processes.append(Process([str(word) for word in command], log, self.environment(**variables)))
        return self.processes[-1]

    def run(self, *command, **variables):
        words = [str(word) for word in command]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with Popen(words, env=self.environment(**variables), text=True, **streams) as process:
            try:
                printed = process.communicate(timeout=150)
            finally:
                process.kill()
        return subprocess.CompletedProcess(words, process.returncode, *printed)

    def worker(self, *flags, processes=1, threads=4, wait=True, **variables):
        process = self.start("dramatiq", "workers.main", "-p", processes, "-t", threads, *flags, **variables)
        if wait:
            self.ready(process, processes)
        return process

    def beat(self, **variables):
        return self.ready(self.start("periodiq", "beat.main", **variables))

    def web(self, *flags, **variables):
        """Returns a client of the API."""
        port = variables.pop("PORT", None) or free_port()
        process = self.start("taskflow", "serve", *flags, PORT=port, **variables)
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False)
        wait_for(lambda: self._alive(process) and answers(client, "/healthz"), what="the API answers")
        return client

    def ready(self, process, leases=1):
        wait_for(lambda: self._alive(process) and len(self.leases_of(process)) == leases, what="it holds its lease")
        return process

    def leases_of(self, process):
        with reading() as db:
            everyone = live_processes(db, WORKER) + live_processes(db, BEAT)
        daemons = [each.id for each in everyone if not each.details.get("crontab")]
        return [each for each in daemons if _group_of(int(each.split(":")[1])) == process.pid]

    def pid_of(self, process):
        """Of its one process that runs jobs."""
        [lease] = self.leases_of(process)
        return int(lease.split(":")[1])

    def close(self):
        for process in self.processes:
            process.signal_group()
            process.wait()

    def _alive(self, process):
        assert process.poll() is None, process.log
        return True


def answers(client, path):
    try:
        return client.get(path).status_code == 200
    except httpx.TransportError:
        return False


def _group_of(pid):
    with suppress(ProcessLookupError):
        return os.getpgid(pid)
