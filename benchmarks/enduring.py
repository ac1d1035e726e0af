"""An hour at a steady rate with pruning on, in which the rate, the memory and the tables' size must level off."""

import statistics
import time
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import psutil

from benchmarks import jobs
from benchmarks.rig import Rig
from benchmarks.rows import Row
from taskflow.ledger.tables import LIVE, runs
from tests.support.ledger import count_runs
from tests.support.waiting import wait_for

SECONDS, SAMPLES = 3600, 30
#: Twice a second: plain runs, runs under a key, and ordered runs of a workflow with two steps.
PLAIN, KEYED, WORKFLOWS, KEYS = 80, 16, 4, 100
#: A run is kept for this share of the time, as if a day were a few minutes.
KEPT = 1 / 12


class Sample(NamedTuple):
    runs_a_second: float
    worker_megabytes: float
    table_megabytes: float
    live_runs: int


def an_hour(rig: Rig) -> Iterator[Row]:
    seconds, samples = rig.sized(SECONDS), list[Sample]()
    with rig.site() as site:
        worker, ticks = site.worker(processes=2, threads=8), count()
        began, period = time.monotonic(), seconds / SAMPLES
        while len(samples) < SAMPLES:
            time.sleep(max(began + (tick := next(ticks)) / 2 - time.monotonic(), 0))
            _dispatch(tick)
            if tick % max(round(period), 1) == 0:
                jobs.prune.dispatch(seconds * KEPT)
            if time.monotonic() - began >= period * (len(samples) + 1):
                samples.append(_sample(rig, worker.pid, period))
                print(
                    f"  {time.monotonic() - began:4.0f} s: {', '.join(f'{it:,.0f}' for it in samples[-1])}", flush=True
                )
        wait_for(lambda: not count_runs(LIVE), what="every run has ended")
        assert not count_runs(runs.c.state != "done"), "a run has failed"
    third = SAMPLES // 3
    for place, (what, unit) in enumerate((("rate", "/s"), ("workers' memory", " MB"), ("tables' size", " MB"))):
        middle, last = (statistics.mean(each[place] for each in samples[at:][:third]) for at in (third, 2 * third))
        figures = f"{last:,.0f}{unit}", f"The third before: {middle:,.0f}{unit}", f"{last / middle:.2f}×", "1× ± 5%"
        yield Row(f"The {what} in the last third of {seconds / 60:g} minutes", *figures, abs(last / middle - 1) <= 0.05)


def _dispatch(tick: int) -> None:
    jobs.noop.using().dispatch_many({"number": each} for each in range(PLAIN))
    jobs.keyed_noop.using().dispatch_many({"key": (tick * KEYED + each) % KEYS} for each in range(KEYED))
    jobs.two_steps.using().dispatch_many({"key": (tick + each) % KEYS} for each in range(WORKFLOWS))


def _sample(rig: Rig, worker_pid: int, period: float) -> Sample:
    lately = f"state = 'done' AND finished_at > now() - interval '{period} s'"
    [(ended,)] = rig.sql(f"SELECT count(*) FROM taskflow_runs WHERE {lately}")
    [(size,)] = rig.sql("SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables")
    # Not the proportional size, which goes up and down with the machine's other processes.
    memory = sum(each.memory_info().rss for each in psutil.Process(worker_pid).children(recursive=True))
    return Sample(ended / period, memory / 1e6, int(size) / 1e6, count_runs(LIVE))
