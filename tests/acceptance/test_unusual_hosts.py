"""Apps and machines that are not as a developer's are."""

import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from shared.settings import settings
from shared.storage import storage
from tests.support.ledger import all_runs, output, reaches, run
from tests.support.site import ROOT, answers
from tests.support.waiting import free_port, port_answers, wait_for

# In a mount namespace of its own, all is read-only but the storage and, as in a container, /dev.
READ_ONLY = """
mount --bind storage storage
for each in / /tmp /var/tmp; do mount -o remount,bind,ro "$(findmnt -n -o TARGET -T $each | tail -1)"; done
ulimit -S -n 1024
exec "$@"
"""
HOARD = """
from taskflow.schedule import schedule
files = [open(__file__) for _ in range(1100)]
schedule.exec("echo spooled").name("hoard").every_second().append_output_to("hoard.txt")
"""


def shop():
    """The variables of `tests.support.gevent_app`, on the test's own ledger."""
    return {
        "TASKFLOW_APP": "tests.support.gevent_app",
        "TASKFLOW_MODULES": None,
        "TASKFLOW_KEY": os.environ["APP_KEY"],
        "TASKFLOW_REDIS_URL": os.environ.get("REDIS_URL"),
        "SHOP_DATABASE": settings().database_url,
    }


def served_by_gevent(site, **variables):
    """Returns a function that has a request dispatch a job, and gives the run's id."""
    port = free_port()
    server = site.start(sys.executable, "-P", ROOT / "tests/support/gevent_app.py", port, **variables)
    wait_for(lambda: port_answers(port) or server.poll())
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False)
    return lambda name: int(client.post(name).raise_for_status().text)


def test_app_with_gevent_uvloop_and_many_files_has_all_its_jobs_run(deployed, site, taskflow):
    worker = site.start("taskflow", "queue:work", "-p", 1, "-t", 4, "--worker-shutdown-timeout", 100, **shop())
    beat = site.start("taskflow", "schedule:work", **shop())
    dispatch = served_by_gevent(site, **shop())
    with ThreadPoolExecutor(8) as clients:
        late = list(clients.map(dispatch, ["late", "late_task", "late_greenlets"]))
        assert [reaches(each).cause for each in late] == ["timeout"] * 3
        ids = list(clients.map(dispatch, ["programs", *["greenlets"] * 12, *["nap"] * 20]))

    assert [(reaches(each).state, run(each).reason) for each in ids] == [("done", None)] * len(ids)
    assert list(map(output, ids[:2])) == ["child THREAD\n", "45\n"]
    assert output(reaches(wait_for(lambda: all_runs(schedule="shell"))[0].id).id) == "from a shell\n"

    cancelled, handed_back = dispatch("endless"), dispatch("endless")
    wait_for(lambda: len(list(Path().glob("began-*"))) == 2)
    taskflow("queue:cancel", cancelled)
    assert reaches(cancelled).state == "cancelled"
    for each in (worker, beat):
        each.signal_group(signal.SIGTERM)
    assert (worker.wait(30), beat.wait(30), run(handed_back).state) == (0, 0, "queued")
    assert ("takes over" in worker.log, Path("went-on").exists()) == (False, False)


def test_sync_driver_works_inside_a_server_that_gevent_has_patched(site):
    dispatch = served_by_gevent(site, **shop(), TASKFLOW_QUEUE_CONNECTION="sync")
    with ThreadPoolExecutor(3) as clients:
        first, second, late = clients.map(dispatch, ["programs", "programs", "late"])
    assert (output(first), output(second), run(late).cause) == ("child THREAD\n", "child THREAD\n", "timeout")


def test_worker_that_was_patched_before_it_could_start_says_so(site):
    Path("early.py").write_text("from gevent import monkey\nmonkey.patch_all()\nimport workers.main")
    ended = site.run("dramatiq", "early", "-p", 1)
    assert (ended.returncode, "gevent has patched this process before" in ended.stderr) == (2, True), ended.stderr


def test_service_runs_on_a_read_only_root_with_many_files_open(site):
    confined = ("unshare", "--map-root-user", "--mount", "sh", "-ec", READ_ONLY, "sh")
    if not shutil.which("unshare") or site.run(*confined, "true").returncode:
        pytest.skip("no mount namespace can be made here")
    Path("hoard.py").write_text(HOARD)
    variables = {"TASKFLOW_MODULES": "hoard", "PORT": free_port(), "TMPDIR": None}
    server = site.start(*confined, "taskflow", "serve", "--workers", 1, **variables)
    worker = site.start(*confined, "dramatiq", "workers.main", "-p", 1, **variables)
    site.start(*confined, "periodiq", "beat.main", **variables)

    client = httpx.Client(base_url=f"http://127.0.0.1:{variables['PORT']}", trust_env=False)
    wait_for(lambda: answers(client, "/healthz") or server.poll())
    assert client.post("/api/v1/tasks", content=bytes(500_000)).status_code == 401  # too large to wait in memory
    first = wait_for(lambda: all_runs(schedule="hoard") or worker.poll())[0]
    assert (reaches(first.id).state, storage().read("hoard.txt")[:7]) == ("done", b"spooled")
