"""What no tuning of the engine can save: its statements alone, each beside the peer that it is to match."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from benchmarks import draining, starting, stepping
from benchmarks.peers import on_nothing
from benchmarks.rig import Rig, timed
from benchmarks.rows import Row, compare_rates, compare_times
from benchmarks.tally import Tally
from tests.support.waiting import wait_for


def floors(rig: Rig) -> Iterator[Row]:
    steps, samples = rig.sized(stepping.STEPS), starting.WARM_UP + rig.sized(starting.SAMPLES)

    def recording() -> float:
        with _bare(rig) as (bare, _):
            return starting.dispatch_rate(rig, bare.record)

    def waiting() -> float:
        with _bare(rig) as (bare, start):
            start("listen")
            wait_for(lambda: rig.redis.client.pubsub_numsub("bare")[0][1] == 2, what="both workers listen")
            return starting.median_wait(bare.dispatch, samples)

    def stepping_alone() -> float:
        with _bare(rig) as (bare, _):
            Tally(steps)
            return steps / timed(lambda: bare.steps(steps))

    def draining_alone() -> float:
        with _bare(rig) as (bare, start):
            tally = Tally(total := rig.sized(draining.JOBS))
            bare.fill(total)
            rig.sql("ANALYZE taskflow_runs")
            start("drain")
            return tally.rate()

    rates = rig.medians(bare=recording, celery=lambda: starting.celery_dispatch_rate(rig))
    yield compare_rates("Only a dispatch's INSERT", rates["bare"], "Celery's `delay`", rates["celery"])
    ms = rig.medians(bare=waiting, celery=lambda: starting.celery_wait(rig, samples))
    yield compare_times("Only a start's commits and messages", ms["bare"], "Celery", ms["celery"], None, unit="ms")
    rates = rig.medians(bare=stepping_alone, dbos=lambda: stepping.dbos_rate(rig, 1, steps, "call"))
    yield compare_rates("Only a step's INSERT", rates["bare"], "DBOS", rates["dbos"])
    rates = rig.medians(bare=draining_alone, pgqueuer=lambda: draining.pgqueuer_rate(rig, on_nothing.BATCH))
    yield compare_rates(
        "Only the two UPDATEs of each run, by the thousand", rates["bare"], "pgqueuer", rates["pgqueuer"]
    )


@contextmanager
def _bare(rig: Rig) -> Iterator[tuple[on_nothing.Bare, Callable[[str], None]]]:
    """With a function that starts two workers."""
    with rig.site() as site, closing(on_nothing.Bare(*(urls := (rig.database_url(site), rig.redis.url)))) as bare:

        def start(command: str) -> None:
            for _ in range(2):
                site.start(sys.executable, "-m", on_nothing.__name__, *urls, command)

        yield bare, start
