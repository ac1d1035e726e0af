from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import Any, Literal

import dramatiq
import pytest
from sqlalchemy import select

from taskflow import job
from taskflow.base.errors import BadInput
from taskflow.database import reading, transaction
from taskflow.hosting.keys import unseal
from taskflow.jobs.flags import parse_command
from taskflow.ledger.tables import runs
from tests.support.ledger import all_runs, claim, end, run


@pytest.fixture
def report():
    @job("reports:build")
    def build(days: int, extra: Any = None, at: datetime | None = None) -> int:
        return days

    return build


def test_dispatch_records_a_run_with_encrypted_arguments(database, report):
    queued = run(report.using(queue=" Slow ", delay=60).dispatch(1, extra="hunter2"))

    assert (queued.job, queued.queue, queued.state, queued.tries) == ("reports:build", "slow", "queued", 3)
    assert queued.run_at - queued.created_at == timedelta(seconds=60)
    with reading() as db:
        row = db.execute(select(runs)).one()
    assert "hunter2" not in str(row)
    assert unseal(row.arguments) == '{"days":1,"extra":"hunter2"}'


def test_run_is_part_of_the_callers_transaction(database, report):
    with suppress(KeyError), transaction() as db:
        report.using(db=db).dispatch(1)
        report.dispatch(2)
        raise KeyError
    assert all_runs() == []


def test_bulk_dispatch_returns_ids_in_order_or_queues_nothing(database, report):
    ids = report.using().dispatch_many({"days": days} for days in range(2500))
    with reading() as db:
        stored = dict(db.execute(select(runs.c.id, runs.c.arguments)).all())
    assert [unseal(stored[run_id]) for run_id in ids] == [f'{{"days":{days}}}' for days in range(2500)]
    with pytest.raises(TypeError):
        report.using().dispatch_many([{"days": 1}, {"days": "two"}])
    with pytest.raises(ValueError, match="stands for one run"):
        report.using(unique="weekly").dispatch_many([{"days": 1}, {"days": 2}])
    assert len(all_runs()) == 2500


def test_unique_key_is_held_only_while_its_run_lives(database, report):
    once = report.using(unique="weekly")
    first = once.dispatch(1)
    running = claim(first)
    assert once.dispatch(2) == first
    assert report.using(unique="daily").dispatch(1) != first
    end(running)
    assert once.dispatch(3) != first


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "missing.*days"),
        ({"dayz": 1}, "dayz"),
        ({"days": "1"}, "days.*integer"),
        ({"days": 1, "extra": object()}, "cannot be stored"),
        ({"days": 1, "extra": {"when": date(2027, 1, 1)}}, "would not survive.*of extra"),
        ({"days": 1, "extra": "\ud800"}, "cannot be stored"),
        ({"days": 1, "extra": "x" * 1_000_000}, "exceed"),
    ],
)
def test_wrong_arguments_fail_in_the_caller(report, arguments, cause):
    with pytest.raises(TypeError, match=cause):
        report.dispatch(**arguments)
    assert all_runs() == []


def test_job_is_a_dramatiq_actor_and_still_a_function(report):
    assert isinstance(report, dramatiq.Actor)
    assert report(days=4) == 4
    sent = run(report.send_with_options(kwargs={"days": 1}, delay=2000).options["run_id"])
    assert sent.run_at - sent.created_at == timedelta(seconds=2)
    with pytest.raises(BadInput, match="max_retries"):
        report.send_with_options(kwargs={"days": 1}, max_retries=1)


@pytest.mark.parametrize("options", [{}, {"max_retries": 3}])
def test_plain_actor_is_refused_with_the_line_to_write(options):
    with pytest.raises(BadInput, match=r'@job\("count", queue="words"\)'):

        @dramatiq.actor(queue_name="words", **options)
        def count():
            pass


@pytest.mark.parametrize(
    "options",
    [
        {"tries": 0},
        {"backoff": [1, -1]},
        {"timeout": "1h"},
        {"queue": "two words"},
        {"rate": "often"},
        {"concurrency": 1, "concurrency_key": "nobody"},
    ],
)
def test_bad_option_is_refused_where_the_job_is_defined(options):
    with pytest.raises(BadInput, match=f"Job bad: .*{list(options)[-1]}"):
        job("bad", **options)(lambda: None)


def test_repeated_name_and_unfit_hook_are_refused(report):
    with pytest.raises(BadInput, match="defined twice"):
        job("reports:build")(lambda: None)
    with pytest.raises(BadInput, match="must take `error`"):
        report.on_failure(lambda error, weeks: None)


def test_flags_come_from_typed_parameters():
    @job("typed")
    def typed(
        user_id: int,
        dry_run: bool = False,
        ids: list[int] | None = None,
        since: datetime | None = None,
        kind: Literal["a", "b"] = "a",
        note: str = "",
    ) -> None:
        pass

    line = "TYPED 7 --dry-run --ids '[1, 2]' --since '2027-01-05 09:00' --kind=b --note 007"
    expected = {"user_id": 7, "dry_run": True, "ids": [1, 2], "kind": "b", "note": "007"}
    assert parse_command(line) == (typed, expected | {"since": datetime(2027, 1, 5, 9, tzinfo=UTC)})
    for bad, cause in {"typed": "USER_ID", "typed x": "integer", "typed 1 --nope": "nope", "tiped": "typed"}.items():
        with pytest.raises(BadInput, match=cause):
            parse_command(bad)


def test_flags_follow_defaults_and_literals_and_never_pass_for_enqueues_own(taskflow):
    @job("loose", concurrency=1, concurrency_key=lambda days: days)
    def loose(days=7, level: Literal[1, 2] | None = None, delay: int = 0):
        pass

    assert parse_command("loose --days 3 --level 2")[1] == {"days": 3, "level": 2}
    assert "Both enqueue and loose take --delay" in taskflow("enqueue", "loose", "--delay", 5, code=2)
    run_id = int(taskflow("enqueue", "loose", "--", "--delay", 5))
    assert unseal(claim(run_id).arguments) == '{"delay":5}'
