"""The example of the guide for async apps, outside the checkout, with only the engine and its libraries installed."""

import re
import signal
from pathlib import Path

import httpx
import pytest

from tests.support.installing import install
from tests.support.site import ROOT, answers
from tests.support.waiting import free_port, wait_for

GUIDE = (ROOT / "engine/docs/asgi.md").read_text()
EXAMPLE = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)[0]
[COMMANDS] = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)
TESTS = """
import asyncio

from sqlalchemy import text

import shop

def test_order_is_shipped(ledger):
    async def place():
        async with shop.Session.begin() as session:
            await session.execute(text("INSERT INTO orders VALUES (1, 0)"))
            await shop.ship.adispatch(1)

    asyncio.run(shop.create_tables())
    asyncio.run(place())
    assert ledger.dispatched(shop.ship) == [{"order": 1}]
    assert [each.state for each in ledger.work()] == ["done"]
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    libraries = ["taskflow-engine[asgi]", "fastapi", "uvicorn", "aiosqlite", "asyncpg", "pytest"]
    return install(tmp_path_factory.mktemp("installed"), "wheel", part="engine", also=libraries)


@pytest.mark.slow
def test_example_runs_as_it_is_written(programs, site, database, request):
    Path("shop.py").write_text(EXAMPLE)
    variables = dict.fromkeys(["PYTHONPATH", "TASKFLOW_MODULES", "APP_KEY", "DATABASE_URL"])
    variables["PATH"] = f"{programs}:/usr/bin:/bin"
    if database == "postgres":
        server = request.getfixturevalue("postgres")
        variables["SHOP_DATABASE"] = server.url(server.new_database()).replace("postgres:", "postgresql+asyncpg:", 1)

    def sh(line, **more):
        result = site.run("sh", "-ec", line, **variables | more)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    export, migrate, work, serve, _ = (re.sub(r" *(&$|#.*)", "", line) for line in COMMANDS.splitlines())
    variables |= dict(line.split("=", 1) for line in sh(f"{export}; env | grep -E '^(TASKFLOW|OPS)_'").split())
    sh(migrate)
    port = free_port()
    daemons = [
        site.start("sh", "-c", f"exec {line}", **variables) for line in (f"{work} -p 1", f"{serve} --port {port}")
    ]
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=40, trust_env=False) as client:
        wait_for(lambda: answers(client, "/docs"), what="the app answers")
        assert f'"{client.post("/orders/1").json()}"' == COMMANDS.rpartition("# ")[2].strip()
        assert client.get("/ops/runs/1").status_code == 403
        assert "orders:ship" in client.get("/ops/runs/1", headers={"Cookie": f"ops={variables['OPS_TOKEN']}"}).text
    for daemon in daemons:
        daemon.signal_group(signal.SIGTERM)
        daemon.wait(60)
        assert "Traceback" not in daemon.log, daemon.log

    Path("test_shop.py").write_text(TESTS)
    assert "1 passed" in sh("pytest -q test_shop.py", SHOP_DATABASE="sqlite+aiosqlite://")
