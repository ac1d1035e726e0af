"""The deployment files. No Docker engine is needed: compose's commands run here as plain processes."""

import re
import shutil
from pathlib import Path

import httpx
import pytest
import yaml
from dotenv import dotenv_values
from dramatiq.cli import make_argument_parser

from cli.web_server import SHUTDOWN_SECONDS
from shared.settings import Settings, settings
from taskflow.worker.supervisor import KEEPER_SECONDS, LEAVING_SECONDS
from tests.support.jobs import quick
from tests.support.ledger import run
from tests.support.people import PASSWORD
from tests.support.site import ROOT, answers, configure
from tests.support.waiting import free_port, wait_for

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def interpolate(text, values):
    """As compose does, for the two forms that the file uses."""

    def replace(match):
        name, kind, argument = match.groups()
        assert values.get(name) or kind == "-", argument
        return values.get(name) or argument

    return re.sub(r"\$\{(\w+):([-?])([^}]*)\}", replace, text)


def export_works(api):
    token = api.post("/api/v1/auth/login", json={"email": "root@example.com", "password": PASSWORD}).json()["token"]
    api.headers["Authorization"] = f"Bearer {token}"
    path = api.post("/api/v1/exports").headers["Location"]
    return wait_for(lambda: answers(api, f"{path}/download"))


def test_compose_file_is_valid_and_safe(site):
    checked = site.run("check-jsonschema", "--builtin-schema", "vendor.compose-spec", ROOT / "docker-compose.yml")
    assert checked.returncode == 0, checked.stdout
    published = {
        name for name, each in SERVICES.items() for port in each.get("ports", ()) if not port.startswith("127.0.0.1:")
    }
    assert published == {"api"}
    assert not SERVICES["worker"].keys() & {"container_name", "hostname", "ports"}, "it must scale"
    for name in SERVICES.keys() - {"migrate", "mailpit"}:
        assert (SERVICES[name]["restart"], "healthcheck" in SERVICES[name]) == ("unless-stopped", True)
    for secret in ("APP_KEY", "PGPASSWORD"):
        with pytest.raises(AssertionError, match=r"Set \w+ in .env"):
            interpolate(SERVICES["api"]["environment"][secret], dotenv_values(ROOT / ".env.example"))
    assert re.findall(r"^USER (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE) == ["10001"]


def test_compose_commands_run_with_composes_environment(deployed, postgres, redis, smtp):
    database, port = postgres.new_database(), free_port()
    postgres.sql("DO $$ BEGIN CREATE ROLE taskflow LOGIN; EXCEPTION WHEN duplicate_object THEN END $$")
    postgres.sql(f"ALTER DATABASE {database} OWNER TO taskflow")
    env_file = dotenv_values(ROOT / ".env.example") | {"APP_ENV": "local", "APP_KEY": settings().app_key}
    env_file |= {
        "APP_URL": "http://localhost",
        "MAIL_URL": smtp.url,
        "MAIL_FROM": "a@example.com",
        "POSTGRES_PASSWORD": "a/b@c#d",
    }
    # What differs outside containers: the servers' addresses, the volume's path and the port.
    here = {"postgres:5432/taskflow": f"127.0.0.1:{postgres.port}/{database}", "redis:6379": f"127.0.0.1:{redis.port}"}
    here |= {"/data": str(Path("volume").absolute()), "3000": str(port)}
    environment = dict.fromkeys(Settings.variables()) | env_file
    for name, value in SERVICES["api"]["environment"].items():
        environment[name] = re.sub("|".join(here), lambda match: here[match[0]], interpolate(value, env_file))
    environment |= {"APP_KEY": settings().app_key, "MAIL_URL": smtp.url}
    assert environment["APP_ENV"] == "production"
    configure(**environment)

    assert deployed.run(*SERVICES["migrate"]["command"]).returncode == 0
    assert deployed.run(*SERVICES["worker"]["healthcheck"]["test"][1:]).returncode == 1
    started = [deployed.start(*SERVICES[name]["command"]) for name in ("api", "worker", "beat")]
    deployed.run("taskflow", "users:create", "root@example.com", "--name", "Root", "--password", PASSWORD, "--admin")
    for name in ("api", "worker", "beat"):
        wait_for(lambda name=name: deployed.run(*SERVICES[name]["healthcheck"]["test"][1:]).returncode == 0)

    assert export_works(httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30))
    assert deployed.run("taskflow", "doctor").returncode == 0
    for process in started:
        process.terminate()
    assert [process.wait(60) for process in started] == [0, 0, 0]


def test_procfile_runs_under_honcho(deployed):
    port = free_port()
    shutil.copy(ROOT / "Procfile", ".")
    assert "release.1 stopped (rc=0)" in deployed.run("honcho", "start", "release").stdout
    deployed.run("taskflow", "users:create", "root@example.com", "--name", "Root", "--password", PASSWORD, "--admin")
    honcho = deployed.start("honcho", "start", "--port", port, "web", "worker", "beat", PORT=port)
    try:
        api = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30)
        wait_for(lambda: answers(api, "/readyz"))
        assert export_works(api)
        wait_for(lambda: deployed.run("taskflow", "health", "beat").returncode == 0)
    finally:
        honcho.terminate()  # its children are in groups of their own, which only it will signal
        honcho.wait(60)
    assert "Killing worker" not in honcho.log


def test_procfile_fits_a_small_host_that_kills_after_30_seconds():
    commands = dict(line.split(": ") for line in (ROOT / "Procfile").read_text().splitlines())
    assert "--processes 2" in commands["worker"], "the default is the host's cores, which a container sees too"
    flags = make_argument_parser().parse_args(commands["worker"].split()[1:])
    assert max(flags.worker_shutdown_timeout / 1000 + LEAVING_SECONDS + KEEPER_SECONDS, SHUTDOWN_SECONDS) < 30
    stated = (ROOT / ".python-version").read_text().strip()
    assert f'requires-python = ">={stated}"' in (ROOT / "pyproject.toml").read_text()


def test_dramatiqs_flags_that_the_docs_claim_work(site):
    page = (ROOT / "engine/docs/reference/commands.md").read_text()
    section = page.partition("## Worker flags")[2].partition("\n## ")[0]
    claimed = {
        flag for row in re.findall(r"^\|.*?\|", section, re.MULTILINE) for flag in re.findall(r"--\w[\w-]+", row)
    }
    Path("lib").mkdir()
    Path("lib/beside.py").write_text("def touch():\n    open('forked', 'w').close()\n")
    line = (
        "--processes 1 --threads 3 --queues chosen --worker-shutdown-timeout 1000 --pid-file pid --log-file log "
        "--path lib . --fork-function beside:touch --worker-fork-timeout 60000 --use-spawn"
    )
    assert claimed == set(re.findall(r"--\S+", line))

    other, chosen = quick.dispatch(), quick.using(queue="chosen").dispatch()
    worker = site.ready(site.start("dramatiq", "workers.main", *line.split()))
    wait_for(lambda: Path("forked").exists() and f"run_id={chosen}" in Path("log").read_text())
    assert (run(chosen).state, run(other).state, Path("pid").read_text()) == ("done", "queued", str(worker.pid))
    worker.terminate()
    assert (worker.wait(60), Path("pid").exists()) == (0, False)
