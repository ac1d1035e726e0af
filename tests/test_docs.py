"""The examples in both manuals load, and do what the manuals say."""

import re
import runpy
import shlex
import textwrap
from itertools import count, islice
from pathlib import Path
from types import SimpleNamespace

import pytest
import time_machine
from sqlalchemy import text

from shared.settings import Settings
from shared.storage import storage
from shared.users.tables import User
from taskflow import Host, clock, result_of, send_signal
from taskflow.beat.planning import Beat
from taskflow.cli.main import built_in_commands
from taskflow.cli.main import taskflow as engines_commands
from taskflow.database import reading
from taskflow.hosting.keys import generate_key
from taskflow.ledger.leases import BEAT, Lease
from taskflow.schedule import schedule
from taskflow.schedule.registry import Schedule
from taskflow.testing import fresh_ledger
from tests.support.ledger import admit, all_runs, output, run, work_off
from tests.support.people import person
from tests.support.release import release_folder, with_moved_imports
from tests.support.site import ROOT
from tests.support.waiting import wait_for

SERVICE, ENGINE = ROOT / "docs", ROOT / "engine/docs"
ENGINE_PAGES = [ROOT / "engine/README.md", *ENGINE.rglob("*.md")]
FRIDAY_NOON = clock.parse_instant("2027-01-08 12:00")
#: The `site` of an app that has adopted the engine has none of the service's settings.
NO_SERVICE = dict.fromkeys(["APP_ENV", "APP_KEY", "MAIL_URL", "TASKFLOW_MODULES"])


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def load(page, **names):
    for example in examples(page):
        exec(example, names)
    return names


def upcoming(name, how_many):
    return [f"{slot:%a %H:%M:%S}" for slot in islice(schedule.entries()[name].timing.slots(FRIDAY_NOON), how_many)]


def without_code(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def test_readmes_job_workflow_and_entry(ledger, taskflow):
    page = ROOT / "README.md"
    _, first, scheduled = (
        [shlex.split(line, comments=True)[1:] for line in it.splitlines()] for it in examples(page, "sh")
    )
    queued = [word for word in first[-1] if word != "--wait"]  # no worker runs here
    load(page, schedule=schedule)
    run_id = int(taskflow(*queued))
    ledger.advance(seconds=2)
    assert result_of(run_id, timeout=0) == "Shipped a box of tea and a box of cups"

    for command in scheduled:
        taskflow(*command)
    ledger.work()
    assert [result_of(each.id, timeout=0) for each in all_runs(schedule="tea")] == ["a box of tea"]
    assert upcoming("tea", 1) == ["Mon 07:00:00"]


def test_engines_first_example_runs_as_it_stands(site):
    page = ROOT / "engine/README.md"
    Path("demo.py").write_text(examples(page)[0])
    result = site.run("sh", "-ec", examples(page, "sh")[-1])
    assert '"Hello, Ana and Hello, Bo"' in result.stdout, result.stdout + result.stderr


@pytest.mark.slow
def test_tutorial_builds_a_shop_whose_own_tests_pass(site):
    page = ENGINE / "tutorial.md"
    for example in examples(page):
        name, inside, code = re.fullmatch(r"# (\w+\.py)(.*?)\n(.*)", example, re.DOTALL).groups()
        above = Path(name).read_text() if Path(name).exists() else ""
        end = "    return app\n"
        Path(name).write_text(above.replace(end, textwrap.indent(code, "    ") + end) if inside else above + code)
    _, settings, first_job, *_ = examples(page, "sh")
    site.run("sh", "-ec", settings.replace("$(taskflow key:generate)", generate_key()))

    printed = [site.run(*shlex.split(line, comments=True), **NO_SERVICE) for line in first_job.splitlines()]
    assert printed[1].stdout == "Orders so far: 0\n", printed
    result = site.run("pytest", "-q", **NO_SERVICE)
    assert "3 passed" in result.stdout, result.stdout


def test_progress_page_follows_its_run_to_the_end(monkeypatch, tmp_path):
    [example] = examples(ENGINE / "progress.md")
    Path("reports.py").write_text(example)
    names = runpy.run_path(str(tmp_path / "reports.py"), run_name="reports")
    client = names["app"].test_client()

    def wait_until_the_page_shows_half(_seconds):
        if next(pages_done) == 10:
            wait_for(lambda: '<progress value="10" max="20"></progress> running' in client.get("/reports/1").text)

    pages_done = count()
    monkeypatch.setitem(names["build"].fn.__globals__, "time", SimpleNamespace(sleep=wait_until_the_page_shows_half))
    with fresh_ledger(names["app"].extensions["taskflow"], tmp_path) as ledger:
        assert "</progress> queued" in client.post("/reports", follow_redirects=True).text
        ledger.work()
        assert "All 20 pages are ready." in client.get("/reports/1").text
        assert client.get("/reports/2").status_code == 404


def test_jobs_examples(ledger):
    build = load(ENGINE / "jobs.md")["build"]
    good, bad = build.dispatch(days=1), build.dispatch(days=-1)
    ledger.work(allow_failures=True)

    assert (output(good), run(good).progress) == ("This is kept as the run's output.\n", 10)
    assert output(all_runs(hook_of=bad)[0].id) == "No report for -1 days: Permanent: days must not be negative\n"


def test_runners_example_ends_the_hungry_attempt_alone(site):
    page = ENGINE / "runners.md"
    Path("example.py").write_text(examples(page)[0])
    commands = (shlex.split(line, comments=True) for line in examples(page, "sh")[0].splitlines())
    *_, shown = [site.run(*each, TASKFLOW_MODULES="example") for each in commands]
    assert "passed its max_memory of 200 MB" in shown.stdout, shown
    assert [each.state for each in all_runs()] == ["done", "failed", "done"]


@pytest.mark.parametrize(("page", "runs"), [("dispatching", 14), ("transactions", 1), ("concurrency", 15)])
def test_script_that_opens_a_guide_queues_its_runs(page, runs):
    load(ENGINE / f"{page}.md", __name__="__main__")
    assert len(all_runs(state="queued")) == runs


def test_limits_examples(ledger, taskflow):
    push = load(page := ENGINE / "concurrency.md")["push"]
    push.dispatch(1)
    ledger.work()
    assert "postponed until" in taskflow("limits:list")
    said = [taskflow(*shlex.split(line, comments=True)[1:]) for line in examples(page, "sh")[-1].splitlines()]
    assert [each.removeprefix("The limit crm ") for each in said] == [
        "is paused.\n",
        "is resumed.\n",
        "allows 2 at once and a rate of 20/minute.\n",
        "allows 5 at once and a rate of 100/minute.\n",
    ]


def test_order_example_holds_one_account_and_gives_the_small_tenant_a_turn(ledger):
    names = load(ENGINE / "order.md", __name__="__main__")
    assert sorted(admit(names["build"], demand=1)) == [7, 27]
    names["time"] = SimpleNamespace(sleep=lambda _: None)
    ledger.work(allow_failures=True)
    ledger.advance(seconds=2)
    assert {each.state for each in all_runs()} == {"done"}
    ended = [each.id for each in sorted(all_runs(job="account:apply"), key=lambda it: it.finished_at) if each.id <= 3]
    assert (run(1).attempt, ended) == (2, [1, 2, 3])


def test_batch_example_makes_one_call(ledger):
    load(ENGINE / "batches.md", __name__="__main__")
    ledger.work(allow_failures=True)
    assert (output(1), result_of(1), result_of(2)) == ("One call for 3 products.\n", "Indexed 7", "Indexed 8")
    assert run(3).reason == "Permanent: No such product."


def test_transactions_example_credits_once(ledger):
    load(ENGINE / "transactions.md", __name__="__main__")
    ledger.work()
    with reading() as db:
        assert db.scalar(text("SELECT credited FROM payments")) == 1


@pytest.mark.processes
def test_scheduling_examples():
    load(ENGINE / "scheduling.md")
    assert upcoming("daily", 1) == ["Sat 08:00:00"]
    assert upcoming("reports:send --days 2", 6)[-2:] == ["Fri 17:00:00", "Mon 08:00:00"]
    assert upcoming("clear_cache", 2) == ["Fri 12:00:30", "Fri 12:01:00"]
    assert upcoming("history:prune", 1) == ["Sat 06:00:00"]
    assert upcoming("morning", 1) == ["Mon 12:00:00"]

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
    assert storage().read("logs/backup.log") == b"cleared\nbacked up\n"


def test_table_of_frequencies():
    load(page := ENGINE / "reference/schedule.md")
    table = page.read_text().partition("| Frequency |")[2].partition("\n\n")[0]
    rows = re.findall(r"^\| `(.+?)`.* \| `(.+)` \|$", table, re.MULTILINE)
    assert len(rows) == len(table.splitlines()) - 2
    for chain, cron in rows:
        assert eval(f"definition.{chain}", {"definition": Schedule().call(print)}).build().timing.expression == cron


def test_workflow_examples(no_entries, ledger):
    names = load(ENGINE / "workflows.md")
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
    names = load(ENGINE / "workflows.md")
    approved, rejected, paid, late = (
        *map(names["pay"].dispatch, (1, 2)),
        *(names["await_payment"].dispatch() for _ in "ab"),
    )
    for run_id, name in ((approved, "approved"), (rejected, "rejected"), (paid, "paid")):
        send_signal(run_id, name)
    ledger.advance(hours=2, allow_failures=True, replay=True)

    assert [result_of(each, timeout=0) for each in (approved, paid, late)] == ["receipt 1", "paid", "late"]
    assert [output(each.id) for each in all_runs(job="orders:refund")] == ["Refunded receipt 2\n"]


def test_testing_example(ledger):
    load(ENGINE / "testing.md")["test_new_user_is_greeted_an_hour_later"](ledger)


def test_services_own_job_and_entry(ledger):
    names = {}
    for example in examples(SERVICE / "jobs.md")[:2]:
        exec(example, names)
    ana = person()
    names["rename"].dispatch(ana.id, "stasia")
    ledger.work()

    with reading() as db:
        assert db.get_one(User, ana.id).name == "Anastasia"
    assert upcoming("exports:prune --days 3", 1) == ["Sat 06:00:00"]
    assert "exports:prune" not in schedule.entries()


@pytest.mark.slow
def test_services_test_passes_in_a_project_of_its_own_whatever_its_env_file_says(site):
    Path("test_welcome.py").write_text(examples(SERVICE / "jobs.md")[-1])
    Path(".env").write_text("APP_ENV=production\nDATABASE_URL=sqlite:///production.db\nQUEUE_CONNECTION=sync\n")
    result = site.run("pytest", "-q", APP_ENV=None, APP_KEY=None, MAIL_URL=None)
    assert ("1 passed" in result.stdout, Path("production.db").exists()) == (True, False), result.stdout
    assert result.returncode == 0, result.stderr


def test_first_releases_pasted_conftest_still_works(site):
    for name, source in zip(["conftest.py", "test_it.py"], examples(release_folder() / "docs/testing.md"), strict=True):
        Path(name).write_text(with_moved_imports(source))
    result = site.run("pytest", "-q", "test_it.py", APP_KEY=None, MAIL_URL=None)
    assert "1 passed" in result.stdout, result.stdout


def test_every_setting_and_command_is_in_its_own_manual():
    def missing(names, page):
        """The table of the schedule's commands has their prefix in its heading."""
        quoted = set(re.findall(r"`([\w:-]+)", page.read_text()))
        return [name for name in names if not {name, name.removeprefix("schedule:")} & quoted]

    assert missing(Host.settings_class.variables(), ENGINE / "reference/settings.md") == []
    assert missing(Settings.variables(), SERVICE / "settings.md") == []
    assert missing(engines_commands.commands, ENGINE / "reference/commands.md") == []
    assert missing(built_in_commands().keys() - engines_commands.commands, SERVICE / "operations.md") == []


def test_engines_manual_needs_nothing_of_the_service():
    variables = Settings.variables().keys() - Host.settings_class.variables()
    commands = built_in_commands().keys() - engines_commands.commands - {"dev", "serve"}
    others = ["make dev", "workers/", "workers.main", "from shared", "tasks:remind", "exports:", "/api/v1"]
    pattern = rf"(?<!\w)({'|'.join(map(re.escape, [*variables, *commands, *others]))})"
    assert [(page.name, found) for page in ENGINE_PAGES for found in re.findall(pattern, page.read_text())] == []


def test_every_link_leads_somewhere_and_the_index_to_every_page():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ENGINE_PAGES, *SERVICE.glob("*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", without_code(page)):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.+)", without_code(target).lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (page, anchor)
    listed = {ENGINE / path for path in re.findall(r"\]\(([^)#]+)\)", (ENGINE / "README.md").read_text())}
    assert set(ENGINE.rglob("*.md")) - listed == {ENGINE / "README.md"}
