"""What the first release stored, and what its users wrote, after the move to the engine."""

import json
import re
from pathlib import Path

import pytest

from tests.support.jobs import notes, release
from tests.support.ledger import all_runs, attempts, output, reaches, run
from tests.support.release import on_first_release, release_folder
from tests.support.site import ROOT, configure
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow
THEIR_JOBS = """
import time
from pathlib import Path
import shared.database
from shared import queue
from shared.database import reading, transaction
from shared.keys import generate_key
from shared.queue import Permanent, current_run, job
from shared.queue.history import get_run
from shared.schedule import next_slots, schedule
from shared.schedule.operations import trigger
from shared.schedule.why import why
from shared.mail.sending import outbox
from workers.loading import load

@queue.job("say", concurrency=1)
def say(word: str = "hello") -> None:
    with shared.database.reading() as db:
        print(word, get_run(db, current_run().id).state)

@job("break", tries=1)
def breaking() -> None:
    if not Path("mended").exists():
        raise ValueError("broken")

@breaking.on_failure
def mourn(error: Exception) -> None:
    print("mourned", error)

@job("wait", tries=2)
def waiting() -> None:
    Path("waiting.notes").write_text("in")
    while not Path("waiting.released").exists():
        time.sleep(0.05)

schedule.job(say).name("chained").yearly().then(say, word="after")
"""

THEIR_DATA = """
    import json
    from api.app import create_app
    from shared.database import transaction
    from shared.queue import control, switches
    from shared.queue.inline import run_in_caller
    from shared.schedule import operations
    from shared.users.accounts import NewUser, create_user
    from shared.users.tokens import create_token
    from theirs import breaking, say

    with transaction() as db:
        ana = create_user(db, NewUser(name="Ana", email="ana@example.com", password="correct horse", admin=True))
        token = create_token(db, ana)[1]
        switches.turn_on(db, switches.queue_pause("slow"))
    api, headers = create_app().test_client(), {"Authorization": f"Bearer {token}"}
    api.post("/api/v1/tasks", json={"title": "Old task"}, headers=headers)
    for _ in range(2):
        api.post("/api/v1/exports", headers=headers)
    run_in_caller(1)
    operations.add("added", "say --word added", "0 0 1 1 *")
    operations.pause("added")
    ids = {
        "limited": say.using().dispatch_many([{"word": "one"}, {"word": "two"}]),
        "delayed": say.using(delay=3600, unique="later").dispatch(),
        "paused": say.using(queue="slow").dispatch(),
        "hooked": operations.trigger("chained"),
        "failed": breaking.dispatch(),
    }
    run_in_caller(ids["failed"])
    with transaction() as db:
        ids["forgotten"] = say.dispatch()
        control.cancel(db, ids["forgotten"])
        control.forget(db, ids["forgotten"])
    print(json.dumps({"token": token, **ids}))
"""


def rewrite_imports(site):
    commands = re.findall(r"```sh\n(.*taskflow.*sed.*|.*sed.*taskflow.*)\n```", (ROOT / "CHANGELOG.md").read_text())
    command = "; ".join(reversed(commands))
    Path("mine").mkdir(exist_ok=True)
    Path("theirs.py").rename("mine/theirs.py")
    assert site.run("sh", "-ec", f"cd mine; {command}").returncode == 0
    Path("mine/theirs.py").rename("theirs.py")


def test_all_that_the_first_release_stored_carries_on(empty_database, site):
    Path("theirs.py").write_text(THEIR_JOBS)
    old = json.loads(on_first_release(THEIR_DATA, TASKFLOW_MODULES="theirs").splitlines()[-1])
    rewrite_imports(site)
    configure(TASKFLOW_MODULES="theirs")

    def taskflow(*words):
        result = site.run("taskflow", *words)
        assert result.returncode == 0, result.stderr
        return result.stdout

    taskflow("migrate")
    site.worker()
    api, headers = site.web("--workers", 1), {"Authorization": f"Bearer {old['token']}"}
    for export in (1, 2):
        wait_for(lambda: "Old task" in api.get(f"/api/v1/exports/{export}/download", headers=headers).text)  # noqa: B023
    assert [output(reaches(each).id) for each in old["limited"]] == ["one running\n", "two running\n"]
    for run_id, words in {old["hooked"]: "after running\n", old["failed"]: "mourned ValueError: broken\n"}.items():
        [hook] = wait_for(lambda: all_runs(hook_of=run_id))  # noqa: B023
        assert output(reaches(hook.id).id) == words
    assert (run(old["delayed"]).reason[:11], "is paused" in run(old["paused"]).reason) == ("Waits until", True)
    assert int(taskflow("enqueue", "say", "--unique", "later")) == old["delayed"]
    assert {each["name"]: each["paused"] for each in json.loads(taskflow("schedule:list", "--json"))}["added"]

    added = int(taskflow("schedule:trigger", "added"))
    assert (added > old["forgotten"], output(reaches(added).id)) == (True, "added running\n")
    Path("mended").touch()
    taskflow("queue:retry", old["failed"])
    reaches(old["failed"], "done")
    assert 'raise ValueError("broken")' in attempts(old["failed"])[0].traceback


def test_worker_of_the_first_release_that_is_not_stopped_loses_nothing(empty_database, site):
    Path("theirs.py").write_text(THEIR_JOBS)
    configure(TASKFLOW_MODULES="theirs")
    on_first_release("import theirs\ntheirs.waiting.dispatch()\ntheirs.say.using().dispatch_many([{}] * 200)")
    old = site.start("dramatiq", "workers.main", "-p", 1, PYTHONPATH=release_folder())
    wait_for(lambda: notes("waiting"))
    rewrite_imports(site)
    assert site.run("taskflow", "migrate").returncode == 0
    release("waiting")

    site.worker()
    assert {(reaches(each).state, run(each).failures) for each in range(1, 202)} == {("done", 0)}
    assert old.poll() is None
