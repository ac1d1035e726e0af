"""Exports: their speed beside `\\copy`, their memory, and pruning them."""

import subprocess
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import httpx
import psutil
from sqlalchemy import exists, select

from benchmarks.rig import Rig, timed, worker_child
from benchmarks.rows import Row, compare_times
from shared.exports.formats import FORMATS
from shared.exports.tables import IS_PENDING
from shared.seeding import seed
from shared.storage.privacy import make_folder
from shared.users.tables import User
from shared.users.tokens import login_token
from taskflow.database import reading
from taskflow.database.transactions import autocommit
from tests.support.ledger import output, reaches
from tests.support.servers import postgres_folder
from tests.support.site import Site
from workers.jobs.prune_exports import prune as prune_exports

TASKS = 1_000_000
PEOPLE = 10_000


@cache
def with_tasks(rig: Rig, tasks: int) -> str:
    """The name of a template database. User 1 is an admin, and user 2 a member with a hundredth of the tasks."""
    with rig.site(keep=True):
        seed(PEOPLE, 0)
        rig.sql("UPDATE users SET admin = true WHERE id = 1")
        if tasks > TASKS:  # only exports read this many, and the indexes would take minutes to fill
            for (index,) in rig.sql("SELECT indexname FROM pg_indexes WHERE tablename = 'tasks'"):
                if index != "tasks_pkey":
                    rig.sql(f"DROP INDEX {index}")
        rig.sql(f"""
            SET session_replication_role = replica;
            INSERT INTO tasks (title, description, status, created_by, assigned_to, due_at, created_at)
            SELECT 'Review the supplier contract ' || n,
                   CASE WHEN n % 2 = 0 THEN 'Check the figures with finance, then send it round.' END,
                   (ARRAY['todo', 'in_progress', 'done'])[1 + n % 3],
                   CASE WHEN n % 100 = 0 THEN 2 ELSE 1 + n % {PEOPLE} END, 1 + n::bigint * 7 % {PEOPLE},
                   date_trunc('second', now()) + n * interval '1 minute', now()
            FROM generate_series(1, {tasks}) n
        """)
        rig.sql("VACUUM ANALYZE")
    return rig.database


def client_of(site: Site, user_id: int) -> httpx.Client:
    client = site.web()
    with reading() as db:
        client.headers["Authorization"] = f"Bearer {login_token(db.get_one(User, user_id))}"
    return client


def csv_speed(rig: Rig) -> Iterator[Row]:
    with rig.site(with_tasks(rig, rig.sized(TASKS))) as site:
        site.worker(threads=8)
        client = client_of(site, 1)
        _export(client, "csv")
        file = next(Path("storage/app/exports").iterdir()).absolute()
        columns = "id bigint, title text, description text, status text, creator text, assignee text"
        rig.sql(f"CREATE TABLE finished ({columns}, due_at timestamp, created_at timestamp)")
        _psql(rig, f"\\copy finished FROM '{file}' CSV HEADER")
        rig.sql("VACUUM ANALYZE")
        rig.sql("CHECKPOINT")
        seconds = rig.medians(
            taskflow=lambda: timed(lambda: _export(client, "csv")),
            psql=lambda: timed(lambda: _psql(rig, "\\copy finished TO 'copy.csv' CSV HEADER")),
        )
        made, copied = file.read_bytes()[3:], Path("copy.csv").read_bytes()
        assert sorted(made.splitlines()) == sorted(copied.splitlines()), "the two did different work"
    work = f"A CSV of {rig.sized(TASKS):,} tasks, from request to done"
    yield compare_times(work, seconds["taskflow"], "`\\copy`", seconds["psql"], target=2.2, aim=1.5)


def format_speed(rig: Rig) -> Iterator[Row]:
    with rig.site(with_tasks(rig, rig.sized(TASKS))) as site:
        site.worker(threads=8)
        client = client_of(site, 1)
        _export(client, "csv")
        seconds = rig.medians(**{kind: partial(timed, partial(_export, client, kind)) for kind in FORMATS})
    for kind, target, aim in (("jsonl", 2.5, 1.5), ("xlsx", 5, 4)):
        yield compare_times(f"The same tasks as `{kind}`", seconds[kind], "The CSV", seconds["csv"], target, aim)


def export_memory(rig: Rig) -> Iterator[Row]:
    """Once each, with a new worker: its peak beyond what it held when idle."""
    for kind, tasks in (("csv", TASKS), ("jsonl", TASKS), ("xlsx", TASKS), ("csv", 10 * TASKS)):
        with rig.site(with_tasks(rig, rig.sized(tasks))) as site:
            child = worker_child(site.worker(threads=8).pid)
            client = client_of(site, 1)
            idle = child.memory_info().rss
            seconds = timed(lambda: _export(client, kind))  # noqa: B023
            more = (_peak_memory(child) - idle) / 1e6
        work = f"Worker memory, {kind} of {rig.sized(tasks):,} ({seconds:.0f} s)"
        yield Row(
            work, f"{idle / 1e6 + more:.0f} MB", f"Idle {idle / 1e6:.0f} MB", f"+{more:.0f} MB", "+60 MB", more <= 60
        )


def pruning(rig: Rig) -> Iterator[Row]:
    peaks: dict[int, float] = {}

    def prune(count: int) -> float:
        with rig.site() as site:
            seed(1, 0)
            rig.sql(f"""
                INSERT INTO exports (user_id, format, filters, status, stuck, file, created_at)
                SELECT 1, 'csv', '{{}}', 'done', false, 'exports/tasks-' || n || '-0123456789abcdef.csv',
                       now() - interval '8 days'
                FROM generate_series(1, {count}) n
            """)
            rig.sql("ANALYZE")
            make_folder(Path("storage/app/exports"))  # in an open one, the worker would first close every file
            for number in range(1, count + 1):
                Path(f"storage/app/exports/tasks-{number}-0123456789abcdef.csv").touch()
            child = worker_child(site.worker().pid)
            run = reaches(prune_exports.dispatch(), "done", seconds=600)
            assert output(run.id).startswith(f"Deleted {count:,} old exports")
            peaks[count] = _peak_memory(child) / 1e6
            return float((run.finished_at - run.started_at).total_seconds())

    few, many = rig.sized(10_000), rig.sized(100_000)
    seconds = rig.medians(few=lambda: prune(few), many=lambda: prune(many))
    ratio, more = seconds["many"] / seconds["few"], peaks[many] - peaks[few]
    ours, beside = (
        f"{seconds['many']:.2f} s, {peaks[many]:.0f} MB",
        f"{few:,}: {seconds['few']:.2f} s, {peaks[few]:.0f} MB",
    )
    yield Row(
        f"Pruning {many:,} exports", ours, beside, f"{ratio:.1f}×", "linear (12×), flat", ratio <= 12 and more < 10
    )


def _export(client: httpx.Client, kind: str) -> None:
    location = client.post("/api/v1/exports", json={"format": kind}).raise_for_status().headers["Location"]
    # To poll the API would take a tenth of a core from the export.
    with autocommit() as connection:
        while connection.scalar(select(exists().where(IS_PENDING))):
            time.sleep(0.01)
    assert (export := client.get(location).json())["status"] == "done", export


def _psql(rig: Rig, command: str) -> None:
    subprocess.run([postgres_folder() / "psql", "-qc", command, rig.postgres.url(rig.database)], check=True)


def _peak_memory(process: psutil.Process) -> int:
    """The kernel's own high-water mark, which no sampling can miss. Linux only."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024
