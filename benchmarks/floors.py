"""What no tuning of the engine can save, beside the peers that it is to match.

One floor has only the statements, and the other also the main guarantees.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from benchmarks import draining, starting, stepping
from benchmarks.peers.on_little import Least
from benchmarks.peers.on_nothing import BATCH, Bare
from benchmarks.rig import Rig, timed
from benchmarks.rows import Median, Row, compare_rates, compare_times
from benchmarks.tally import Tally
from tests.support.waiting import wait_for

_FLOORS = {"bare": "only its statements", "least": "with the main guarantees"}


def floors(rig: Rig) -> Iterator[Row]:
    def beside(measure: Callable[[Rig, type[Bare]], float], peer: Callable[[], float]) -> dict[str, Median]:
        return rig.medians(bare=partial(measure, rig, Bare), least=partial(measure, rig, Least), peer=peer)

    rates = beside(_draining, lambda: draining.pgqueuer_rate(rig, BATCH))
    for floor, what in _FLOORS.items():
        yield compare_rates(f"An async drain, {what}", rates[floor], "pgqueuer", rates["peer"])
    ms = beside(_waiting, lambda: starting.celery_wait(rig, _samples(rig)))
    for floor, what in _FLOORS.items():
        yield compare_times(f"A start, {what}", ms[floor], "Celery", ms["peer"], None, unit="ms")
    rates = beside(_stepping, lambda: stepping.dbos_rate(rig, 1, rig.sized(stepping.STEPS), "call"))
    for floor, what in _FLOORS.items():
        yield compare_rates(f"A step, {what}", rates[floor], "DBOS", rates["peer"])


def _draining(rig: Rig, floor: type[Bare]) -> float:
    with _site(rig, floor) as (client, start):
        tally = Tally(total := rig.sized(draining.JOBS))
        client.fill(total)
        rig.sql("ANALYZE taskflow_runs")
        start("drain")
        rate = tally.rate()
        done = "SELECT count(*) FROM taskflow_runs WHERE state = 'done'"
        wait_for(lambda: rig.sql(done) == [(total,)], what="every run is recorded as done")
        return rate


def _waiting(rig: Rig, floor: type[Bare]) -> float:
    with _site(rig, floor) as (client, start):
        start("listen")
        wait_for(lambda: rig.redis.client.pubsub_numsub("bare")[0][1] == 2, what="both workers listen")
        return starting.median_wait(client.dispatch, _samples(rig))


def _stepping(rig: Rig, floor: type[Bare]) -> float:
    with _site(rig, floor) as (client, _):
        Tally(steps := rig.sized(stepping.STEPS))
        return steps / timed(lambda: client.steps(steps))


def _samples(rig: Rig) -> int:
    return starting.WARM_UP + rig.sized(starting.SAMPLES)


@contextmanager
def _site(rig: Rig, floor: type[Bare]) -> Iterator[tuple[Bare, Callable[[str], None]]]:
    """With a function that starts two workers."""
    with rig.site() as site, closing(floor(*(urls := (rig.database_url(site), rig.redis.url)))) as client:

        def start(command: str) -> None:
            for _ in range(2):
                site.start(sys.executable, "-m", floor.__module__, *urls, command)

        yield client, start
