"""The examples in the docs load, and do what the docs say."""

import re
from itertools import islice
from pathlib import Path

import time_machine
from sqlalchemy import text

from shared.mail.sending import outbox
from shared.settings import Settings
from shared.storage import storage
from shared.users.tables import User
from taskflow import clock, result_of, send_signal
from taskflow.beat.planning import Beat
from taskflow.database import reading
from taskflow.ledger.leases import BEAT, Lease
from taskflow.schedule import schedule
from taskflow.schedule.registry import Schedule
from tests.support.ledger import all_runs, claim, end, output, run, work_off
from tests.support.people import person
from tests.support.release import release_folder, with_moved_imports
from tests.support.site import ROOT

DOCS = ROOT / "docs"
FRIDAY_NOON = clock.parse_instant("2027-01-08 12:00")


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def load(page, **names):
    for example in examples(page):
        exec(example, names)
    return names


def upcoming(name, count):
    return [f"{slot:%a %H:%M:%S}" for slot in islice(schedule.entries()[name].timing.slots(FRIDAY_NOON), count)]


def test_scheduling_examples():
    load(DOCS / "scheduling.md")
    assert upcoming("daily", 1) == ["Sat 08:00:00"]
    assert upcoming("tasks:remind --hours 4", 6)[-2:] == ["Fri 17:00:00", "Mon 08:00:00"]
    assert upcoming("clear_cache", 2) == ["Fri 12:00:30", "Fri 12:01:00"]
    assert upcoming("exports:prune --days 7", 1) == ["Sat 06:00:00"]
    assert upcoming("morning", 1) == ["Mon 12:00:00"]
    assert "exports:prune" not in schedule.entries()

    beat = Beat(schedule.entries(), Lease(BEAT))
    for day in ("2027-01-08 12:00", "2027-01-11 12:00"):
        with time_machine.travel(clock.parse_instant(day)):
            beat.tick()
            work_off()
    ran = {each.schedule: each for each in all_runs(state="done")}
    assert ran.keys() >= schedule.entries().keys()
    assert (ran["daily"].queue, output(ran["daily"].id)) == ("reports", "1 days up to 2027-01-11 08:00:00+00:00\n")
    assert (ran["df -h ."].tries, "Filesystem" in output(ran["df -h ."].id)) == (2, True)
    followers = [output(each.id) for each in all_runs(hook_of=ran["backup"].id)]
    assert followers == ["It printed 18 characters.\n", "30 days up to None\n"]
    assert (storage().read("logs/backup.log"), outbox) == (b"cleared\nbacked up\n", [])


def test_table_of_frequencies():
    table = (DOCS / "scheduling.md").read_text().partition("| Frequency |")[2].partition("\n\n")[0]
    rows = re.findall(r"^\| `(.+?)`.* \| `(.+)` \|$", table, re.MULTILINE)
    assert len(rows) == len(table.splitlines()) - 2
    for chain, cron in rows:
        assert eval(f"definition.{chain}", {"definition": Schedule().call(print)}).build().timing.expression == cron


def test_jobs_examples():
    names = load(DOCS / "jobs.md")
    ana = person()
    bad = names["build"].dispatch(days=-1)
    for each in all_runs(job="reports:build")[2:-1]:
        end(claim(each.id))
    names["rename"].dispatch(ana.id, "stasia")
    work_off()

    assert (output(names["run_id"]), run(names["run_id"]).progress) == ("This is kept as the run's output.\n", 10)
    assert output(all_runs(hook_of=bad)[0].id) == "No report for -1 days: Permanent: days must not be negative\n"
    with reading() as db:
        assert db.get_one(User, ana.id).name == "Anastasia"


def test_workflow_examples(no_entries, ledger):
    names = load(DOCS / "workflows.md")
    run_id, ignored = names["fulfil"].dispatch(order=7), names["fulfil"].dispatch(order=8)
    names["reserve_all"].dispatch(2)
    send_signal(run_id, "approved", {"by": 3})
    ledger.advance(minutes=1)

    assert result_of(run_id, timeout=0) == "Shipped a box of tea and a box of cups."
    ledger.advance(days=1, allow_failures=True)
    assert run(ignored).reason == "Permanent: Nobody approved it."
    with reading() as db:
        assert db.scalars(text("SELECT id FROM reservations")).all() == [7, 8, 1, 2]


def test_examples_of_undos_and_races(no_entries, ledger):
    names = load(DOCS / "workflows.md")
    approved, rejected, paid, late = (
        *map(names["pay"].dispatch, (1, 2)),
        *(names["await_payment"].dispatch() for _ in "ab"),
    )
    for run_id, name in ((approved, "approved"), (rejected, "rejected"), (paid, "paid")):
        send_signal(run_id, name)
    ledger.advance(hours=2, allow_failures=True, replay=True)

    assert [result_of(each, timeout=0) for each in (approved, paid, late)] == ["receipt 1", "paid", "late"]
    assert [output(each.id) for each in all_runs(job="orders:refund")] == ["Refunded receipt 2\n"]


def test_testing_example_passes_in_a_project_of_its_own_whatever_its_env_file_says(site):
    [example] = examples(DOCS / "testing.md")
    Path("test_welcome.py").write_text(example)
    Path(".env").write_text("APP_ENV=production\nDATABASE_URL=sqlite:///production.db\nQUEUE_CONNECTION=sync\n")
    result = site.run("pytest", "-q", APP_ENV=None, APP_KEY=None, MAIL_URL=None)
    assert ("1 passed" in result.stdout, Path("production.db").exists()) == (True, False), result.stdout


def test_engines_first_example_runs_as_it_stands(site):
    page = DOCS / "engine.md"
    Path("demo.py").write_text(examples(page)[0])
    commands = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)[0]
    result = site.run("sh", "-ec", commands)
    assert '"Hello, Ana"' in result.stdout, result.stdout + result.stderr


def test_first_releases_pasted_conftest_still_works(site):
    for name, source in zip(["conftest.py", "test_it.py"], examples(release_folder() / "docs/testing.md"), strict=True):
        Path(name).write_text(with_moved_imports(source))
    result = site.run("pytest", "-q", "test_it.py", APP_KEY=None, MAIL_URL=None)
    assert "1 passed" in result.stdout, result.stdout


def test_every_setting_is_documented_and_every_link_leads_somewhere():
    assert [name for name in Settings.variables() if f"`{name}`" not in (DOCS / "settings.md").read_text()] == []
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "engine/README.md", *DOCS.glob("*.md")]:
        for path, _, anchor in re.findall(r"\]\(([^)#]*)(#([^)]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
                assert anchor in [each.lower().replace(" ", "-") for each in headings], (page.name, anchor)
