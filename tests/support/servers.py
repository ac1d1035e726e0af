"""Real PostgreSQL and Redis servers on loopback, which a test may stop, freeze and restart."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest
import redis

from tests.support.waiting import free_port, wait_for

#: For a case whose fixture has it run on both databases, when other tests send PostgreSQL all of its SQL.
sqlite_only = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def need(program, found):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return found


def system_program(name):
    """Debian keeps servers in a folder that only root has on its PATH."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin")


def postgres_folder():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    found = debian[-1] if debian else shutil.which("initdb")
    return found and Path(found).resolve().parent


class Postgres:
    def __init__(self, *, durable=False, standby_of=None, max_connections=200):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="taskflow-postgres-"))
        self._options = f"-p {self.port} -k {self.folder} -c listen_addresses=127.0.0.1"
        self._options += f" -c max_connections={max_connections} -c max_prepared_transactions=2"
        # A zone and a date style that nothing may depend on.
        self._options += "" if durable else " -c fsync=off -c timezone=Asia/Kathmandu -c datestyle=ISO,DMY"
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(self.folder, self._user)
        if standby_of:
            copying = ("--write-recovery-conf", "--checkpoint=fast", "--no-sync")
            self._run("pg_basebackup", f"--dbname={standby_of.url('postgres')}", *copying)
        else:
            self._run("initdb", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C", "--no-sync")
        self.start()

    def url(self, database):
        return f"postgres://postgres@127.0.0.1:{self.port}/{database}"

    def sql(self, statement, database="postgres"):
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self, template="template1"):
        name = f"db_{secrets.token_hex(4)}"
        self.sql(f"CREATE DATABASE {name} TEMPLATE {template}")
        return name

    def start(self):
        if not (self.folder / "data/postmaster.pid").exists():
            self._run("pg_ctl", "start", "--wait", f"--log={self.folder}/log", f"--options={self._options}")

    def stop(self, mode="fast"):
        if (self.folder / "data/postmaster.pid").exists():
            self._run("pg_ctl", "stop", "--wait", f"--mode={mode}")

    def close(self):
        self.stop("immediate")
        shutil.rmtree(self.folder)

    def _run(self, program, *arguments):
        command = [postgres_folder() / program, f"--pgdata={self.folder}/data", *arguments]
        subprocess.run(command, user=self._user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)


class Redis:
    """It saves only when told to, so a restart finds it empty, or as of the last `client.save()`."""

    def __init__(self, *options):
        self.port, self._options = free_port(), options
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.folder = Path(tempfile.mkdtemp(prefix="taskflow-redis-"))
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def start(self):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *self._options]
        self._process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL)
        wait_for(self._answers)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)

    def _answers(self):
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False
