"""A new Django project, outside the checkout, follows the guide with only the engine's wheel installed."""

import json
import re
import signal
from pathlib import Path

import httpx
import pytest

from tests.support.django_project import database_of
from tests.support.installing import install
from tests.support.site import ROOT, answers
from tests.support.waiting import free_port, wait_for

GUIDE = (ROOT / "engine/docs/django.md").read_text()
pytestmark = pytest.mark.slow


def test_project_adopts_the_engine_by_its_guide(site, database, request, tmp_path_factory):
    programs = install(tmp_path_factory.mktemp("installed"), "wheel", part="engine", also=["django", "psycopg2-binary"])
    variables = dict.fromkeys(["PYTHONPATH", "TASKFLOW_MODULES", "APP_KEY"]) | {"PATH": f"{programs}:/usr/bin:/bin"}

    def sh(line, **more):
        result = site.run("sh", "-ec", line, **variables | more)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    sh("django-admin startproject mysite . && python manage.py startapp shop")
    additions = re.findall(r"```python\n# (\S+)\n(.*?)```", GUIDE, re.DOTALL)
    if database == "postgres":
        server = request.getfixturevalue("postgres")
        additions += [
            ("mysite/settings.py", f"DATABASES['default'] = {database_of(server.url(server.new_database()))}")
        ]
    for name, code in additions:
        with Path(name).open("a") as file:
            file.write(code)
    [commands] = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)
    make, migrate, work, beat = (re.sub(r" *[&#].*", "", line) for line in commands.splitlines())
    assert "Applied TaskFlow's engine 0001" in sh(f"{make} && {migrate} && {migrate} --check")

    port = free_port()
    site.start("sh", "-c", f"exec python manage.py runserver {port} --noreload", **variables)
    daemons = [site.start("sh", "-c", f"exec {line}", **variables) for line in (f"{work} -p 1", beat)]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)
    wait_for(lambda: answers(client, "/admin/login/"))
    run_id = client.get("/order/").json()["run"]
    wait_for(lambda: "orders:ship" in daemons[0].log, what="the job has run")  # asking by command is costly
    show = f"taskflow runs:show {run_id} --json"
    wait_for(lambda: '"done"' in sh(show, DJANGO_SETTINGS_MODULE="mysite.settings"))
    assert client.get("/ops/").headers["Location"].startswith("/admin/login/")
    wait_for(lambda: site.run("python", "manage.py", "taskflow", "health", "beat", **variables).returncode == 0)
    for daemon in daemons:
        daemon.signal_group(signal.SIGTERM)
        assert (daemon.wait(60), "Traceback" in daemon.log) == (0, False), daemon.log

    assert "Ran 1 test" in sh("python manage.py test")
    sh("python manage.py taskflow orders:repeat")
    look = 'import sys; print([each.shipped for each in Order.objects.order_by("pk")], "flask" in sys.modules)'
    assert sh(f"python manage.py shell -v0 -c '{look}'") == "[True, False] False\n"
    assert len(json.loads(sh("python manage.py taskflow runs:list --job orders:ship --json"))) == 2
