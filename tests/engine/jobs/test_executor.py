"""A job's life, through the sync driver."""

import os
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from sqlalchemy import select, text

from shared.settings import settings
from taskflow import Permanent, Postpone, Skip, current_run, job
from taskflow.database import reading, transaction
from taskflow.hosting.keys import generate_key
from taskflow.jobs import executor
from taskflow.ledger.tables import attempts as attempts_table
from taskflow.ledger.tables import runs
from taskflow.operations import control
from tests.support.jobs import create_effects, effects, spin
from tests.support.ledger import all_runs, attempts, change, output, run, work_off
from tests.support.servers import sqlite_only
from tests.support.site import configure


@pytest.fixture(autouse=True)
def sync(database):
    configure(QUEUE_CONNECTION="sync")


def test_job_runs_in_the_caller_once_its_transaction_commits():
    seen = []

    @job("work")
    def work(at: datetime, pair: tuple[int, str]) -> None:
        seen.append((at, pair, current_run().attempt, current_run().slot))
        print("out")
        print("err", file=sys.stderr)
        current_run().progress(3, of=10)

    at = datetime(2027, 1, 1, tzinfo=UTC)
    with transaction():
        run_id = work.using(delay=3600).dispatch(at, (1, "é"))
        assert seen == []
    assert seen == [(at, (1, "é"), 1, None)]
    assert (run(run_id).state, run(run_id).progress, run(run_id).progress_of) == ("done", 3, 10)
    assert output(run_id) == "out\nerr\n"


def test_each_attempt_is_kept_and_the_hook_runs_once_after_the_last():
    told = []

    @job("work", backoff=3600)
    def work(word: str, days: int = 7) -> None:
        print(f"{word} in attempt {current_run().attempt}")
        raise ValueError(word)

    work.on_failure(lambda error, days: told.append((str(error), days)))
    run_id = work.dispatch("hunter2")

    assert (run(run_id).state, run(run_id).reason) == ("failed", "ValueError: hunter2")
    assert told == [("ValueError: hunter2", 7)]
    assert [each.output for each in attempts(run_id)] == [f"hunter2 in attempt {n}\n" for n in (1, 2, 3)]
    assert all("raise ValueError(word)" in each.traceback and each.worker for each in attempts(run_id))
    with reading() as db:
        assert "hunter2" not in str([db.execute(select(table)).all() for table in (runs, attempts_table)])


@sqlite_only
@pytest.mark.parametrize(
    ("raised", "state", "failures", "reason"),
    [
        (Permanent("no use"), "failed", 1, "Permanent: no use"),
        (Skip("nothing\0to do"), "skipped", 0, r"nothing\x00to do"),
        (Postpone("later", seconds=60), "queued", 0, "Postponed: later"),
        (SystemExit(3), "failed", 3, "SystemExit: 3"),
        (ValueError("\0\ud800"), "failed", 3, "ValueError"),
    ],
)
def test_what_a_job_raises_decides_its_end(raised, state, failures, reason):
    @job("work")
    def work() -> None:
        raise raised

    ended = run(work.dispatch())
    assert (ended.state, ended.failures) == (state, failures)
    assert reason in ended.reason


@sqlite_only
def test_long_output_keeps_its_start_and_its_end():
    @job("work")
    def work() -> None:
        for number in range(100_000):
            print(number)

    kept = output(work.dispatch())
    assert (kept[:4], kept[-6:]) == ("0\n1\n", "99999\n")
    assert "characters cut" in kept
    assert len(kept) < 65_000


def test_effect_commits_with_the_finish_or_not_at_all():
    create_effects()

    @job("work")
    def work() -> None:
        mine = current_run()
        if mine.attempt == 2:
            change(mine.id, attempt=3, token=3, state="queued")  # as if it had been rescued and taken over
        with mine.completing() as db:
            db.execute(text("INSERT INTO effects VALUES (:id, :n)"), {"id": mine.id, "n": mine.attempt})
            if mine.attempt == 1:
                raise ValueError
        raise KeyError("too late to matter")

    run_id = work.dispatch()
    assert effects() == []
    work_off()
    assert effects() == [(run_id, 4)]
    assert run(run_id).state == "done"
    assert "too late to matter" in output(run_id)


def test_current_run_shows_nothing_of_the_workers():
    seen = []
    job("looks")(lambda: seen.extend([current_run(), current_run()])).dispatch()

    of_any_job = {"id", "attempt", "slot", "parent_id", "progress", "completing"}
    of_steps = {"step", "commit", "using", "gather", "call", "undo", "cursor", "renamed", "removed"}
    waits = {"sleep", "wait_for", "wait_for_any"}
    assert seen[0] is seen[1]
    assert {name for name in dir(seen[0]) if not name.startswith("_")} == of_any_job | of_steps | waits


@sqlite_only
def test_timeout_interrupts_a_job_that_swallows_exceptions():
    ended = run(spin.dispatch())
    assert (ended.state, ended.attempt, ended.reason) == ("failed", 2, "The attempt timed out after 0.5 s.")


@sqlite_only
def test_run_that_no_key_opens_fails_and_works_once_the_key_is_back():
    seen = []
    work = job("work")(lambda word: seen.append(word))
    old = settings().app_key
    configure(QUEUE_CONNECTION="database")
    run_id = work.dispatch("hello")
    configure(QUEUE_CONNECTION="sync", APP_KEY=generate_key())
    work_off()
    assert (run(run_id).state, run(run_id).attempt) == ("failed", 1)
    assert "APP_PREVIOUS_KEYS" in run(run_id).reason

    configure(APP_PREVIOUS_KEYS=f"{generate_key()}, {old}")
    with transaction() as db:
        control.retry(db, run_id)
    assert (run(run_id).state, seen) == ("done", ["hello"])


@sqlite_only
def test_run_knows_the_run_that_dispatched_it():
    child = job("child")(lambda: print("from the child"))
    parent = job("parent")(lambda: child.dispatch())
    parent_id = parent.dispatch()
    assert [(each.state, each.parent_id, output(each.id)) for each in all_runs()] == [
        ("done", None, ""),
        ("done", parent_id, "from the child\n"),
    ]


def test_timeout_holds_while_the_job_keeps_the_database_waiting():
    configure(LEASE_SECONDS=1)

    @job("work", tries=1, timeout=0.6)
    def work() -> None:
        with current_run().completing():
            for _ in range(500):
                time.sleep(0.01)

    assert run(work.dispatch()).reason == "The attempt timed out after 0.6 s."


def test_memory_error_that_leaves_no_room_to_describe_it_still_fails_the_attempt(monkeypatch):
    def run_out(*_):
        raise MemoryError

    monkeypatch.setattr(executor, "_outcome_of", run_out)
    run_id = job("hungry", tries=1)(lambda: run_out()).dispatch()
    work_off()
    assert (run(run_id).state, run(run_id).cause) == ("failed", "memory")


def test_isolated_job_that_runs_in_its_caller_gives_the_folder_back():
    here, run_id = Path.cwd(), job("moving", isolated=True)(lambda: os.chdir("/")).dispatch()
    work_off()
    assert (run(run_id).state, Path.cwd()) == ("done", here)
